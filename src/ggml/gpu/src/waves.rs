//! Ordering launches so that barriers stand only where the data needs them.

use crate::launch::Call;

/// How many waves a launch may move up by. It keeps the time linear.
const REACH: usize = 8;

/// Puts each call in the first wave after those that hold a call which it conflicts with.
pub fn arrange(calls: Vec<Call>) -> Vec<Vec<Call>> {
    let mut waves: Vec<Vec<Call>> = Vec::new();
    for call in calls {
        let is_open = |wave: &&Vec<Call>| !wave.iter().any(|earlier| earlier.conflicts_with(&call));
        let first_open = waves.len() - waves.iter().rev().take(REACH).take_while(is_open).count();
        match waves.get_mut(first_open) {
            Some(wave) => wave.push(call),
            None => waves.push(vec![call]),
        }
    }
    waves
}

#[cfg(test)]
mod tests {
    use ggml_abi::ggml_type;

    use super::*;
    use crate::view::View;

    /// The sizes of the waves for copies between slots.
    fn sizes(copies: &[(u64, u64)]) -> Vec<usize> {
        let slot = |index| View::contiguous(ggml_type::F32, 64 * index, [16, 1, 1, 1]);
        let call = |&(from, to)| Call::new("copy.c").reads("SOURCE", slot(from)).writes("RESULT", slot(to));
        arrange(copies.iter().map(call).collect()).iter().map(Vec::len).collect()
    }

    #[test]
    fn only_hazards_part_launches() {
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
