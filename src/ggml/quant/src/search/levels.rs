//! The sets of integers that a value is rounded to.

use super::{greater, lesser};
use crate::block::Block;
use crate::codebooks::IQ4_VALUES;
use crate::floats::{nearest_integer, round_to_even};

pub trait Levels: Copy {
    /// The greatest integer, if the integers start at zero and an offset moves them.
    fn span(self) -> Option<f32>;

    /// Where on the integers' axis a group's largest value is put in one of `lanes` trials.
    fn peak_position(self, lane: usize, lanes: usize) -> f32;

    /// The integer nearest to `position`.
    fn nearest(self, position: f32) -> f32;

    /// How many integers lie below the one nearest to `position`.
    fn code(self, position: f32) -> u8;
}

/// Every integer of a range.
#[derive(Clone, Copy)]
pub struct Uniform {
    least: f32,
    greatest: f32,
}

impl Uniform {
    pub fn of<B: Block>() -> Self {
        Self::new(B::RANGE)
    }

    pub(super) fn new((least, greatest): (i8, i8)) -> Self {
        Self { least: least.into(), greatest: greatest.into() }
    }
}

impl Levels for Uniform {
    fn span(self) -> Option<f32> {
        (self.least == 0.0).then_some(self.greatest)
    }

    fn peak_position(self, lane: usize, lanes: usize) -> f32 {
        // From clipping the largest value by a step, to leaving a few steps unused.
        self.least - 0.9 + (1.65 - 0.09 * self.least) * lane as f32 / (lanes - 1) as f32
    }

    #[inline(always)]
    fn nearest(self, position: f32) -> f32 {
        round_to_even(lesser(greater(position, self.least), self.greatest))
    }

    #[inline(always)]
    fn code(self, position: f32) -> u8 {
        nearest_integer(self.nearest(position) - self.least) as u8
    }
}

/// The integers of the IQ4 formats.
#[derive(Clone, Copy)]
pub struct NonLinear;

impl NonLinear {
    /// The nearest code and its integer, for each half step from -128 on. No midpoint falls inside a half step.
    const NEAREST: ([u8; 512], [f32; 512]) = {
        let mut codes = [0; 512];
        let mut integers = [0.0; 512];
        let mut cell = 0;
        let mut code = 0;
        while cell < 512 {
            if code < 15 && cell as i32 - 256 >= IQ4_VALUES[code] as i32 + IQ4_VALUES[code + 1] as i32 {
                code += 1;
            }
            (codes[cell], integers[cell]) = (code as u8, IQ4_VALUES[code] as f32);
            cell += 1;
        }
        (codes, integers)
    };

    #[inline(always)]
    fn cell(position: f32) -> usize {
        nearest_integer(lesser(greater(2.0 * position + 255.5, 0.0), 511.0)) as usize % 512
    }
}

impl Levels for NonLinear {
    fn span(self) -> Option<f32> {
        None
    }

    fn peak_position(self, lane: usize, lanes: usize) -> f32 {
        // The integers are lopsided, so the largest value is tried at both ends.
        let progress = lane as f32 / lanes as f32;
        72.0 * progress + if progress < 0.6 { -140.0 } else { 60.0 }
    }

    #[inline(always)]
    fn nearest(self, position: f32) -> f32 {
        Self::NEAREST.1[Self::cell(position)]
    }

    #[inline(always)]
    fn code(self, position: f32) -> u8 {
        Self::NEAREST.0[Self::cell(position)]
    }
}
