//! How a kernel or a pooling window moves along one dimension of an image.

use std::ops::Range;

#[derive(Clone, Copy)]
pub struct ConvAxis {
    /// The image's length.
    pub len: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: isize,
    pub dilation: usize,
}

impl ConvAxis {
    /// Along a dimension that the image does not have.
    pub const UNIT: Self = Self { len: 1, taps: 1, stride: 1, padding: 0, dilation: 1 };

    pub fn new(len: usize, taps: usize, stride: i32, padding: i32, dilation: i32) -> Self {
        Self {
            len,
            taps,
            stride: stride.max(1) as usize,
            padding: padding as isize,
            dilation: dilation.max(1) as usize,
        }
    }

    /// The steps of `0..count` for which `start + step * size` lies in the image, and the first such position.
    #[inline]
    fn inside(&self, start: isize, size: usize, count: usize) -> (Range<usize>, usize) {
        let steps_to = |position: isize| ((position - start).max(0) as usize).div_ceil(size).min(count);
        let is_whole = start >= 0 && start as usize + count.saturating_sub(1) * size < self.len;
        let steps = if is_whole { 0..count } else { steps_to(0)..steps_to(self.len as isize) };
        (steps.clone(), (start + (steps.start * size) as isize).max(0) as usize)
    }

    /// The taps of window number `window` that lie in the image, each with its position there.
    #[inline]
    pub fn taps_of(&self, window: usize) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let dilation = self.dilation;
        let (taps, first) = self.inside((window * self.stride) as isize - self.padding, dilation, self.taps);
        taps.enumerate().map(move |(step, tap)| (tap, first + step * dilation))
    }

    /// Those of `count` windows whose tap number `tap` lies in the image, and its position in the first of them.
    #[inline]
    pub fn windows_of(&self, tap: usize, count: usize) -> (Range<usize>, usize) {
        self.inside((tap * self.dilation) as isize - self.padding, self.stride, count)
    }

    /// The taps that lie on `position`, each with the number of its window, which is below `count`.
    #[inline]
    pub fn covering(&self, position: usize, count: usize) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let Self { taps, stride, padding, dilation, .. } = *self;
        let reach = position as isize + padding;
        let first = ((reach - ((taps - 1) * dilation) as isize).max(0) as usize).div_ceil(stride);
        let end = usize::try_from(reach).map_or(0, |reach| count.min(reach / stride + 1));
        let offsets = (first..end).map(move |window| (reach as usize - window * stride, window));
        offsets
            .filter(move |(offset, _)| offset.is_multiple_of(dilation))
            .map(move |(offset, window)| (offset / dilation, window))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_three_walks_give_the_pairs_of_the_definition() {
        for code in 0..5 * 4 * 3 * 5 * 3 {
            let len = 1 + code % 5;
            let taps = 1 + code / 5 % 4;
            let count = 6;
            let settings @ [stride, padding, dilation] = [1 + code / 20 % 3, code / 60 % 5, 1 + code / 300];
            let axis = ConvAxis::new(len, taps, stride as i32, padding as i32, dilation as i32);
            let position = |window: usize, tap: usize| {
                (window * stride + tap * dilation).checked_sub(padding).filter(|&position| position < len)
            };
            let expected: Vec<_> = (0..count * taps)
                .filter_map(|pair| Some([pair / taps, pair % taps, position(pair / taps, pair % taps)?]))
                .collect();
            let sorted = |mut found: Vec<[usize; 3]>| {
                found.sort_unstable();
                found
            };
            let by_window =
                (0..count).flat_map(|window| axis.taps_of(window).map(move |(tap, position)| [window, tap, position]));
            let by_position = (0..len)
                .flat_map(|position| axis.covering(position, count).map(move |(tap, window)| [window, tap, position]));
            let by_tap = (0..taps).flat_map(|tap| {
                let (windows, first) = axis.windows_of(tap, count);
                windows.enumerate().map(move |(step, window)| [window, tap, first + step * stride])
            });
            for found in [by_window.collect(), by_position.collect(), by_tap.collect()] {
                assert_eq!(sorted(found), expected, "{len} long, {taps} taps, {settings:?}");
            }
        }
    }
}
