//! Operators that copy elements to other places.

use ggml_abi::Layout;
use ggml_abi::ggml_type::*;

use crate::encoding::{Param, Slots};
use crate::views::reshaped;
use crate::{Operand, Operator, Result, fits_i32, require, result, result_like, with_row_len};

operator! {
    /// A contiguous copy, in another shape if need be.
    pub struct Cont<T> {
        sources { a: T }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for Cont<T> {
    fn infer(&self) -> Result<Layout> {
        reshaped(self.a.layout(), self.ne)
    }
}

operator! {
    /// Converts `src` into the memory of `dst`, and stands for `dst` after that. A cast is its own `dst`.
    pub struct Cpy<T> {
        sources { src: T, dst: T }
    }
}

impl<T: Operand> Operator for Cpy<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.src.layout().n_elements() == self.dst.layout().n_elements(), "equal numbers of elements")?;
        Ok(self.dst.layout())
    }
}

/// A part of a tensor's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    /// Of dimensions 1 to 3.
    pub strides: [usize; 3],
    pub offset: usize,
}

/// The slots are unsigned, since a stride may exceed 2 GiB.
impl Param for Region {
    fn read(slots: &Slots, at: usize) -> Result<Self> {
        let [strides @ .., offset] = <[u32; 4]>::read(slots, at)?.map(|bytes| bytes as usize);
        Ok(Self { strides, offset })
    }

    fn write(&self, slots: &mut Slots, at: usize) {
        let [nb1, nb2, nb3] = self.strides;
        [nb1, nb2, nb3, self.offset].write(slots, at);
    }
}

impl Region {
    /// The layout that `part` has in the region.
    pub fn layout_of(self, part: Layout) -> Layout {
        let [nb1, nb2, nb3] = self.strides;
        Layout { nb: [part.ty.block_bytes(), nb1, nb2, nb3], ..part }
    }

    fn infer(self, whole: Layout, part: Layout) -> Result<Layout> {
        require(part.n_elements() <= whole.n_elements(), "a part no larger than the whole")?;
        require(self.offset < 1 << 30, "an offset below 2^30")?;
        result_like(whole)
    }

    fn check_bounds(self, whole: Layout, part: Layout) -> Result<()> {
        require(whole.ty == part.ty && whole.is_contiguous(), "a contiguous whole of the part's type")?;
        let placed = self.layout_of(part);
        require(self.strides.into_iter().all(fits_i32) && placed.is_aligned(self.offset), "an aligned region")?;
        require(placed.fits_in(whole.n_bytes(), self.offset), "a region inside the whole")
    }
}

operator! {
    /// `whole`, with `part` added to a region of it.
    pub struct Acc<T> {
        sources { whole: T, part: T }
        params { region: Region = 0, inplace: bool = 4 }
    }
}

impl<T: Operand> Operator for Acc<T> {
    fn infer(&self) -> Result<Layout> {
        let [whole, part] = [self.whole, self.part].map(T::layout);
        require(whole.is_contiguous() && whole.ty == F32 && part.ty == F32, "F32 operands, the first contiguous")?;
        self.region.infer(whole, part)
    }

    fn check_bounds(&self) -> Result<()> {
        self.region.check_bounds(self.whole.layout(), self.part.layout())
    }
}

operator! {
    /// `whole`, with `part` in place of a region of it.
    pub struct Set<T> {
        sources { whole: T, part: T }
        params { region: Region = 0, inplace: bool = 4 }
    }
}

impl<T: Operand> Operator for Set<T> {
    fn infer(&self) -> Result<Layout> {
        self.region.infer(self.whole.layout(), self.part.layout())
    }

    fn check_bounds(&self) -> Result<()> {
        self.region.check_bounds(self.whole.layout(), self.part.layout())
    }
}

operator! {
    /// Tiles the result with copies of `a`.
    pub struct Repeat<T> {
        sources { a: T }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for Repeat<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        let repeated = result(a.ty, self.ne)?;
        require(a.is_empty() || a.can_repeat(repeated), "a shape that is a multiple of the operand's")?;
        Ok(repeated)
    }

    fn check_bounds(&self) -> Result<()> {
        require(!self.a.layout().is_empty() || self.ne.contains(&0), "something to repeat")
    }
}

operator! {
    pub struct Concat<T> {
        sources { a: T, b: T }
        params { dim: usize = 0 }
    }
}

impl<T: Operand> Operator for Concat<T> {
    fn infer(&self) -> Result<Layout> {
        let [a, b] = [self.a, self.b].map(T::layout);
        require(self.dim < 4, "a dimension below 4")?;
        require(a.ty == b.ty, "operands of one type")?;
        require((0..4).all(|dim| dim == self.dim || a.ne[dim] == b.ne[dim]), "shapes that differ only along `dim`")?;
        let mut ne = a.ne;
        ne[self.dim] += b.ne[self.dim];
        result(a.ty, ne)
    }
}

operator! {
    /// Adds elements around each dimension: zeros or, if `circular`, those from the other end.
    pub struct Pad<T> {
        sources { a: T }
        params {
            /// Before and after dimension 0, then before and after dimension 1, and so on.
            widths: [i32; 8] = 0,
            circular: bool = 8,
        }
    }
}

impl<T> Pad<T> {
    pub fn before(&self, dim: usize) -> i32 {
        self.widths[2 * dim]
    }

    pub fn after(&self, dim: usize) -> i32 {
        self.widths[2 * dim + 1]
    }
}

impl<T: Operand> Operator for Pad<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        let padded = |dim: usize| a.ne[dim].wrapping_add_signed(self.before(dim) as isize + self.after(dim) as isize);
        result(a.ty, std::array::from_fn(padded))
    }
}

operator! {
    /// Pads each row with its mirror image.
    pub struct PadReflect1d<T> {
        sources { a: T }
        params { before: usize = 0, after: usize = 1 }
    }
}

impl<T: Operand> Operator for PadReflect1d<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        require(a.ty == F32 && a.is_contiguous(), "a contiguous F32 operand")?;
        require(self.before < a.ne[0] && self.after < a.ne[0], "padding shorter than a row")?;
        result(F32, with_row_len(a.ne, self.before + a.ne[0] + self.after))
    }
}

operator! {
    pub struct Roll<T> {
        sources { a: T }
        params { shifts: [i32; 4] = 0 }
    }
}

impl<T: Operand> Operator for Roll<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        require(a.nb[0] == a.ty.block_bytes(), "contiguous rows")?;
        let is_short = |dim: usize| (self.shifts[dim].unsigned_abs() as usize) < a.ne[dim];
        require((0..4).all(is_short), "shifts shorter than their dimensions")?;
        result_like(a)
    }
}
