//! Cutting a graph into parts, since systems reset a GPU that spends too long on one submission.

use crate::driver::{CompiledLaunch, ConcurrentSet};

/// The most that a part holds, unless it is one launch.
#[derive(Clone, Copy, Debug)]
pub struct PartSize {
    pub flops: u64,
    pub launches: usize,
}

/// Each part is a list of concurrent sets. A set may be divided among parts.
pub fn split_into_parts<'a, 'l, P>(
    sets: &'a [ConcurrentSet<'l, P>],
    size: PartSize,
) -> Vec<Vec<&'a [CompiledLaunch<'l, P>]>> {
    let mut parts = Vec::new();
    let mut part = Vec::new();
    let mut held = PartSize { flops: 0, launches: 0 };
    for set in sets {
        let mut start = 0;
        for (index, CompiledLaunch { launch, .. }) in set.iter().enumerate() {
            let is_full = held.launches >= size.launches || held.flops.saturating_add(launch.flops) > size.flops;
            if is_full && held.launches > 0 {
                if index > start {
                    part.push(&set[start..index]);
                }
                parts.push(std::mem::take(&mut part));
                held = PartSize { flops: 0, launches: 0 };
                start = index;
            }
            held.flops += launch.flops;
            held.launches += 1;
        }
        part.push(&set[start..]);
    }
    if held.launches > 0 {
        parts.push(part);
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lower::tests::LIMITS;
    use crate::{Call, Launch};

    /// Launches are given and returned as their millions of FLOP. A part holds 10, in at most 4 launches.
    fn parts(sets: &[&[u64]]) -> Vec<Vec<Vec<u64>>> {
        let launch = |&work: &u64| Launch { flops: work * 1_000_000, ..Call::new("cpy.c").items(1).finish(&LIMITS, 1) };
        let launches: Vec<Vec<_>> = sets.iter().map(|set| set.iter().map(launch).collect()).collect();
        let compiled = |launch| CompiledLaunch { launch, pipeline: &() };
        let sets: Vec<Vec<_>> = launches.iter().map(|set| set.iter().map(compiled).collect()).collect();
        let work_of = |set: &&[CompiledLaunch<()>]| set.iter().map(|it| it.launch.flops / 1_000_000).collect();
        let parts = split_into_parts(&sets, PartSize { flops: 10_000_000, launches: 4 });
        parts.iter().map(|part| part.iter().map(work_of).collect()).collect()
    }

    #[test]
    fn a_part_ends_before_the_launch_that_would_overfill_it() {
        assert_eq!(parts(&[&[4], &[6], &[1], &[2]]), [[[4], [6]], [[1], [2]]]);
        assert_eq!(parts(&[&[1], &[8, 7], &[2]]), [[[1], [8]], [[7], [2]]]);
        assert_eq!(parts(&[&[1; 8]]), [[[1; 4]], [[1; 4]]]);
    }

    #[test]
    fn a_launch_that_is_too_large_stands_alone() {
        assert_eq!(parts(&[&[50, 1], &[60], &[2]]), [[[50]], [[1]], [[60]], [[2]]]);
        assert!(parts(&[]).is_empty());
    }
}
