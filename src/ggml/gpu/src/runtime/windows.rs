//! Host memory that is larger than a driver's largest buffer is imported as several, which overlap.

use std::ops::Range;

/// A driver rounds both ends of an import to pages, which have 64 KiB at most.
const ROUNDING: usize = 2 << 16;

/// Ranges of some memory, such that each tensor lies whole in the last that starts at or before it. `None` if a tensor
/// may take nearly all of a buffer, or more.
pub fn windows(len: usize, max_allocation: usize, max_tensor_size: usize) -> Option<Vec<Range<usize>>> {
    let window_len = max_allocation.saturating_sub(ROUNDING);
    let mut windows = Vec::new();
    let mut start = 0;
    while len - start > window_len {
        windows.push(start..start + window_len);
        start += window_len.checked_sub(max_tensor_size).filter(|&step| step > window_len / 16)?;
    }
    windows.push(start..len);
    Some(windows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tensor_lies_in_a_window() {
        for (len, tensor_size) in [(100, 100), (101, 1), (250, 30), (1000, 90)] {
            let windows = windows(len, 100 + ROUNDING, tensor_size).unwrap();
            assert!(windows.iter().all(|window| window.len() <= 100 && window.end <= len));
            for start in 0..=len - tensor_size {
                assert!(windows.iter().rfind(|window| window.start <= start).unwrap().end >= start + tensor_size);
            }
        }
    }

    #[test]
    fn a_tensor_that_no_buffer_holds_is_refused() {
        assert_eq!(windows(250, 100 + ROUNDING, 100), None);
        assert_eq!(windows(250, 100 + ROUNDING, 101), None);
    }
}
