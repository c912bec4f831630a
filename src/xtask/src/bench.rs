//! `cargo xtask bench`: a llama.cpp build's own `llama-bench`, on its libraries and on ours, alternately.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Result;
use crate::dist::{self, Part};
use crate::tools::target;

/// Machines drift, so each ratio is of two runs that follow each other, and the median counts.
const ROUNDS: usize = 3;

/// One line of `llama-bench`'s report.
struct Measurement {
    case: String,
    tokens_per_second: f64,
}

/// `arguments` go to `llama-bench`.
pub fn run(build: &Path, arguments: &[&str]) -> Result {
    if !arguments.iter().any(|argument| matches!(*argument, "-m" | "--model")) {
        return Err("name a model: cargo xtask bench --against DIR -m MODEL.gguf".into());
    }
    let folders = ["", "bin", "build/bin"].map(|folder| build.join(folder));
    let programs = folders.iter().find(|folder| folder.join("llama-bench").is_file());
    let programs = programs.ok_or_else(|| format!("there is no llama-bench in {}", build.display()))?;
    dist::build(&[Part::Ggml, Part::Llama])?;

    let theirs = vec![programs.clone(), programs.join("../lib")];
    let ours = [vec![target("dist/lib")], theirs.clone()].concat();
    let bench = |libraries: &[PathBuf]| -> Result<Command> {
        let mut command = Command::new(programs.join("llama-bench"));
        command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?).stderr(Stdio::inherit());
        Ok(command)
    };
    let loaded = output(bench(&ours)?.env("LD_TRACE_LOADED_OBJECTS", "1"))?;
    for name in ["libllama.so.1", "libggml.so.1"] {
        if !loaded.contains(&*target("dist/lib").join(name).to_string_lossy()) {
            return Err(format!(
                "this llama-bench does not load our {name}: it must be a shared build of llama.cpp 1.0.0"
            )
            .into());
        }
    }

    let mut rounds = Vec::new();
    for round in 1..=ROUNDS {
        eprintln!("round {round} of {ROUNDS}");
        let measure =
            |libraries| parse(&output(bench(libraries)?.args(["-r", "1"]).args(arguments).args(["-o", "csv"]))?);
        rounds.push([measure(&theirs)?, measure(&ours)?]);
    }
    print!("{}", table(&rounds));
    Ok(())
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed ({})", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// The first line names the columns, and in the others every field is quoted.
fn parse(report: &str) -> Result<Vec<Measurement>> {
    let mut lines = report.lines();
    let columns: Vec<_> = lines.next().unwrap_or_default().split(',').collect();
    let measurement = |line: &str| {
        let fields: Vec<_> = line.trim_matches('"').split("\",\"").collect();
        let field = |name: &str| {
            let found = columns.iter().position(|column| *column == name).and_then(|column| fields.get(column));
            found.copied().ok_or_else(|| format!("llama-bench reports no {name}"))
        };
        let mut case = Path::new(field("model_filename")?).file_stem().unwrap_or_default().display().to_string();
        for (name, label) in
            [("n_prompt", "prompt"), ("n_gen", "generate"), ("n_depth", "depth"), ("n_threads", "threads")]
        {
            if field(name)? != "0" {
                case += &format!(", {label} {}", field(name)?);
            }
        }
        Ok(Measurement { case, tokens_per_second: field("avg_ts")?.parse()? })
    };
    lines.map(measurement).collect()
}

fn table(rounds: &[[Vec<Measurement>; 2]]) -> String {
    let mut table =
        "| case | llama.cpp, tokens/s | Guanaco, tokens/s | ratio |\n| --- | ---: | ---: | ---: |\n".to_owned();
    for (line, Measurement { case, .. }) in rounds[0][0].iter().enumerate() {
        let median = |figure: fn([f64; 2]) -> f64| {
            let mut all: Vec<_> =
                rounds.iter().map(|pair| figure(pair.each_ref().map(|side| side[line].tokens_per_second))).collect();
            all.sort_by(f64::total_cmp);
            all[all.len() / 2]
        };
        let theirs = median(|[theirs, _]| theirs);
        let ours = median(|[_, ours]| ours);
        let ratio = median(|[theirs, ours]| ours / theirs);
        table += &format!("| {case} | {theirs:.1} | {ours:.1} | {ratio:.2}x |\n");
    }
    table
}

#[test]
fn the_ratio_is_the_median_of_the_rounds() {
    let report = |rate: f64| {
        let header = "cpu_info,model_filename,n_threads,n_prompt,n_gen,n_depth,avg_ts";
        parse(&format!("{header}\n\"Fast, new\",\"models/tiny.gguf\",\"2\",\"0\",\"32\",\"0\",\"{rate}\"\n")).unwrap()
    };
    let rounds = [[10.0, 30.0], [20.0, 40.0], [30.0, 45.0]].map(|pair| pair.map(report));
    assert!(table(&rounds).ends_with("| tiny, generate 32, threads 2 | 20.0 | 40.0 | 2.00x |\n"));
}
