//! The constant tables that some formats index.

mod points;

/// The integers of IQ4_NL and IQ4_XS.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the value of each E2M1 float: the integers of MXFP4 and NVFP4.
pub const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The vectors that an I-quant chooses from.
pub struct Grid<const DIM: usize, const POINTS: usize> {
    pub points: [[i8; DIM]; POINTS],
    /// The values that a coordinate can have, in ascending order.
    pub levels: &'static [i8],
}

impl<const DIM: usize, const POINTS: usize> Grid<DIM, POINTS> {
    const fn expand(packed: &[u16; POINTS], levels: &'static [i8]) -> Self {
        let bits = levels.len().next_power_of_two().ilog2() as usize;
        let mut points = [[0; DIM]; POINTS];
        let mut at = 0;
        while at < POINTS * DIM {
            points[at / DIM][at % DIM] = levels[(packed[at / DIM] as usize >> (at % DIM * bits)) % (1 << bits)];
            at += 1;
        }
        Self { points, levels }
    }

    /// Points are in ascending order, with the last coordinate as the most significant.
    pub(crate) fn index_of(&self, point: [i8; DIM]) -> Option<usize> {
        self.points.binary_search_by(|other| other.iter().rev().cmp(point.iter().rev())).ok()
    }
}

/// The grid of IQ1_S and IQ1_M.
pub static IQ1_GRID: Grid<8, 2048> = Grid::expand(&points::IQ1, &[-1, 0, 1]);
pub static IQ2_XXS_GRID: Grid<8, 256> = Grid::expand(&points::IQ2_XXS, &[8, 25, 43]);
pub static IQ2_XS_GRID: Grid<8, 512> = Grid::expand(&points::IQ2_XS, &[8, 25, 43]);
pub static IQ2_S_GRID: Grid<8, 1024> = Grid::expand(&points::IQ2_S, &[8, 25, 43]);
pub static IQ3_XXS_GRID: Grid<4, 256> = Grid::expand(&points::IQ3_XXS, &[4, 12, 20, 28, 36, 44, 52, 62]);
pub static IQ3_S_GRID: Grid<4, 512> = Grid::expand(&points::IQ3_S, &[1, 3, 5, 7, 9, 11, 13, 15]);

/// Eight sign bits from the low seven of `bits`: the last makes the number of minus signs even.
#[inline(always)]
pub const fn even_signs(bits: u8) -> u8 {
    let signs = bits & 0x7f;
    signs | (0x6996u32 >> ((signs ^ signs >> 4) & 15) << 7) as u8
}
