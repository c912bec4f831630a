//! Operators whose result is their source's memory, in another shape or order.

use ggml_abi::Layout;

use crate::encoding::{Param, Slots};
use crate::{Operand, Operator, Result, require, result};

operator! {
    pub struct Reshape<T> {
        sources { a: T }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for Reshape<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.a.layout().is_contiguous(), "a contiguous operand")?;
        reshaped(self.a.layout(), self.ne)
    }
}

pub(crate) fn reshaped(a: Layout, ne: [usize; 4]) -> Result<Layout> {
    let n_elements = ne.into_iter().try_fold(1, usize::checked_mul);
    require(n_elements == Some(a.n_elements()), "a shape with as many elements")?;
    result(a.ty, ne)
}

/// Bytes from the start of a view's source. It is stored as a `size_t`, in two slots.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ViewOffset(pub usize);

impl Param for ViewOffset {
    fn read(slots: &Slots, at: usize) -> Result<Self> {
        let mut bytes = [0; size_of::<usize>()];
        for (word, slot) in bytes.chunks_exact_mut(4).zip(&slots[at..]) {
            word.copy_from_slice(&slot.to_ne_bytes());
        }
        Ok(Self(usize::from_ne_bytes(bytes)))
    }

    fn write(&self, slots: &mut Slots, at: usize) {
        for (slot, &word) in slots[at..].iter_mut().zip(self.0.to_ne_bytes().as_chunks().0) {
            *slot = i32::from_ne_bytes(word);
        }
    }
}

operator! {
    /// It may reach past its source, so whoever makes it checks it against the tensor that owns the memory.
    pub struct View<T> {
        sources { a: T }
        params { offset: ViewOffset = 0 }
        result { ne: [usize; 4], nb: [usize; 4] }
    }
}

impl<T: Operand> View<T> {
    /// A view with contiguous rows, which its source must have too. `strides` are those of dimensions 1 to 3.
    pub fn of_rows(a: T, ne: [usize; 4], strides: [usize; 3], offset: usize) -> Self {
        let [nb1, nb2, nb3] = strides;
        Self { a, offset: ViewOffset(offset), ne, nb: [a.layout().nb[0], nb1, nb2, nb3] }
    }
}

impl<T: Operand> Operator for View<T> {
    fn infer(&self) -> Result<Layout> {
        let ty = self.a.layout().ty;
        require(self.nb[0] == ty.block_bytes(), "contiguous rows")?;
        Ok(Layout { nb: self.nb, ..result(ty, self.ne)? })
    }
}

operator! {
    /// Dimension `i` of `a` becomes dimension `axes[i]`.
    pub struct Permute<T> {
        sources { a: T }
        params { axes: [usize; 4] = 0 }
    }
}

impl<T: Operand> Operator for Permute<T> {
    fn infer(&self) -> Result<Layout> {
        require((0..4).all(|axis| self.axes.contains(&axis)), "each axis once")?;
        Ok(self.a.layout().permuted(self.axes))
    }
}

operator! {
    /// Swaps the first two dimensions.
    pub struct Transpose<T> {
        sources { a: T }
    }
}

impl<T: Operand> Operator for Transpose<T> {
    fn infer(&self) -> Result<Layout> {
        Ok(self.a.layout().transposed())
    }
}

operator! {
    /// Keeps a backend busy, to test what happens meanwhile.
    pub struct Sleep<T> {
        sources { a: T }
        params { microseconds: i32 = 0 }
    }
}

impl<T: Operand> Operator for Sleep<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.microseconds >= 0, "a time that is not negative")?;
        Ok(self.a.layout())
    }
}
