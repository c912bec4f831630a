//! The table against `offsets.txt`, which has what the compiler makes of each release's `llama.h`.

use guanaco_releases::{MAX_SIZE, ROWS, Release, Struct, UNWRITTEN};

#[test]
fn each_layout_has_the_recorded_offsets() {
    let recorded: Vec<&str> = include_str!("offsets.txt").lines().collect();
    let mut lines = Vec::new();
    for row in &ROWS {
        assert_eq!(row.release.row().name, row.name);
        for of in Struct::ALL {
            let layout = of.layout(row.release);
            assert!(layout.size <= MAX_SIZE);
            let fields: String = layout.fields().map(|(name, bytes)| format!(" {name}:{bytes:?}")).collect();
            lines.push(format!("{} {} {}{fields}", row.name, of.c_name(), layout.size));
        }
    }
    assert_eq!(lines.len(), recorded.len());
    for (line, recorded) in lines.iter().zip(recorded) {
        assert_eq!(line, recorded);
    }
}

#[test]
fn the_current_release_has_our_own_sizes() {
    use llama_abi::*;
    let ours = [
        size_of::<llama_model_params>(),
        size_of::<llama_context_params>(),
        size_of::<llama_model_quantize_params>(),
        size_of::<llama_perf_context_data>(),
    ];
    assert_eq!(Struct::ALL.map(|of| of.layout(Release::CURRENT).size), ours);
}

fn defaults(release: Release) -> [(Struct, Vec<u8>); 4] {
    Struct::ALL.map(|of| {
        let mut buffer = vec![UNWRITTEN; 2 * MAX_SIZE];
        of.layout(release).write_defaults(&mut buffer);
        (of, buffer)
    })
}

#[test]
fn no_release_is_taken_for_another() {
    for row in &ROWS {
        assert_eq!(Release::recognise(&defaults(row.release), |name| row.mark == Some(name)), Some(row.release));
    }
}

#[test]
fn an_unknown_build_is_not_recognised() {
    assert_eq!(Release::recognise(&defaults(Release::B7700), |_| false), None);
    let layout = Struct::ContextParams.layout(Release::CURRENT);
    let after_last_flag = layout.fields().find(|(name, _)| *name == "kv_unified").unwrap().1.end;
    for (new_field, value) in [(layout.size, 0), (after_last_flag, 1)] {
        let mut defaults = defaults(Release::CURRENT);
        defaults[Struct::ContextParams as usize].1[new_field] = value;
        assert_eq!(Release::recognise(&defaults, |_| true), None);
    }
}
