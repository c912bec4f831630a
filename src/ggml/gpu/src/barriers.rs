//! Ordering launches so that barriers stand only where the data needs them.

use crate::launch::Call;

/// How many sets a launch may move up by. It keeps the time linear.
const REACH: usize = 8;

/// Groups calls into sets that may run concurrently. Each goes in the first set after the last that it conflicts with.
pub fn concurrent_sets(calls: Vec<Call>) -> Vec<Vec<Call>> {
    let mut sets: Vec<Vec<Call>> = Vec::new();
    for call in calls {
        let is_open = |set: &&Vec<Call>| !set.iter().any(|earlier| earlier.conflicts_with(&call));
        let first_open = sets.len() - sets.iter().rev().take(REACH).take_while(is_open).count();
        match sets.get_mut(first_open) {
            Some(set) => set.push(call),
            None => sets.push(vec![call]),
        }
    }
    sets
}

#[cfg(test)]
mod tests {
    use ggml_abi::ggml_type;

    use super::*;
    use crate::view::View;

    /// The sizes of the sets for copies between slots.
    fn sizes(copies: &[(u64, u64)]) -> Vec<usize> {
        let slot = |index| View::contiguous(ggml_type::F32, 64 * index, [16, 1, 1, 1]);
        let call = |&(from, to)| Call::new("cpy.c").reads("SOURCE", slot(from)).writes("RESULT", slot(to));
        concurrent_sets(copies.iter().map(call).collect()).iter().map(Vec::len).collect()
    }

    #[test]
    fn only_hazards_separate_launches() {
        assert_eq!(sizes(&[(1, 2), (1, 3)]), [2]);
        for hazard in [(2, 3), (3, 1), (3, 2)] {
            assert_eq!(sizes(&[(1, 2), hazard]), [1, 1]);
        }
    }

    #[test]
    fn independent_chains_share_their_barriers() {
        assert_eq!(sizes(&[(1, 2), (2, 3), (3, 4), (1, 5), (5, 6)]), [2, 2, 1]);
    }
}
