//! Single values of a tensor in host memory. Integers and floats convert to each other as in C.

use ggml_cpu::convert;

use crate::prelude::*;

/// One element of a tensor.
struct Element {
    ty: ggml_type,
    bytes: &'static mut [u8],
}

impl Element {
    /// # Safety
    /// The tensor must be in host memory, and nothing else may use the value while this does.
    unsafe fn at(tensor: Tensor, indices: [c_int; 4]) -> Self {
        let offset = indices.iter().zip(tensor.nb()).try_fold(0usize, |sum, (&index, stride)| {
            sum.checked_add(usize::try_from(index).ok()?.checked_mul(stride)?)
        });
        let offset = offset
            .filter(|&offset| offset < tensor.n_bytes())
            .unwrap_or_else(|| abort!("{tensor:?} has no element {indices:?}"));
        require!(!tensor.ty().is_quantized() && !tensor.data().is_null(), "{tensor:?} has no single values in memory");
        // SAFETY: the element lies in the tensor, and the caller has it alone.
        Self { ty: tensor.ty(), bytes: unsafe { array_mut(tensor.data().add(offset), tensor.ty().block_bytes()) } }
    }

    /// # Safety
    /// As for [`Self::at`].
    unsafe fn at_flat_index(tensor: Tensor, index: i64) -> Self {
        let [n0, n1, n2, _] = tensor.ne().map(|len| len.max(1) as i64);
        let indices = [index % n0, index / n0 % n1, index / (n0 * n1) % n2, index / (n0 * n1 * n2)];
        // SAFETY: the caller has promised a tensor in host memory, and has the element alone.
        unsafe { Self::at(tensor, indices.map(|index| index as c_int)) }
    }

    /// `f64` holds every `f32` and every `i32`.
    fn get(self) -> f64 {
        if let (ggml_type::I32, Ok(bytes)) = (self.ty, (*self.bytes).try_into()) {
            return i32::from_ne_bytes(bytes).into();
        }
        let mut value = [0.0];
        convert::to_floats(self.ty, self.bytes, &mut value);
        value[0].into()
    }

    fn set(self, value: f64) {
        match self.ty {
            ggml_type::I8 => self.bytes.copy_from_slice(&(value as i32 as i8).to_ne_bytes()),
            ggml_type::I16 => self.bytes.copy_from_slice(&(value as i32 as i16).to_ne_bytes()),
            ggml_type::I32 => self.bytes.copy_from_slice(&(value as i32).to_ne_bytes()),
            ty => convert::from_floats(ty, &[value as f32], self.bytes),
        }
    }
}

/// # Safety
/// As for [`Element::at`], of every value.
unsafe fn fill(tensor: Tensor, value: f64) -> Tensor {
    for index in 0..tensor.n_elements() as i64 {
        // SAFETY: the caller has promised a tensor in host memory that nothing else uses.
        unsafe { Element::at_flat_index(tensor, index) }.set(value);
    }
    tensor
}

/// A new `I32` scalar, in a context that allocates.
#[export]
pub unsafe extern "C" fn ggml_new_i32(ctx: Arg<Context>, value: i32) -> Tensor {
    // SAFETY: the caller passes a context whose tensors are in host memory.
    unsafe { fill(ctx.tensor(ggml_type::I32, [1; 4]), value.into()) }
}

/// Sets every value, and returns the tensor.
#[export]
pub unsafe extern "C" fn ggml_set_i32(tensor: Arg<Tensor>, value: i32) -> Tensor {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { fill(*tensor, value.into()) }
}

/// Value number `i`, counting along the first dimension first.
#[export]
pub unsafe extern "C" fn ggml_get_i32_1d(tensor: ConstArg<Tensor>, i: c_int) -> i32 {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { Element::at_flat_index(*tensor, i.into()) }.get() as i32
}

/// Sets value number `i`, counting along the first dimension first.
#[export]
pub unsafe extern "C" fn ggml_set_i32_1d(tensor: ConstArg<Tensor>, i: c_int, value: i32) {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { Element::at_flat_index(*tensor, i.into()) }.set(value.into());
}

/// The value at these coordinates.
#[export]
pub unsafe extern "C" fn ggml_get_i32_nd(tensor: ConstArg<Tensor>, i0: c_int, i1: c_int, i2: c_int, i3: c_int) -> i32 {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { Element::at(*tensor, [i0, i1, i2, i3]) }.get() as i32
}

/// Sets the value at these coordinates.
#[export]
pub unsafe extern "C" fn ggml_set_i32_nd(
    tensor: ConstArg<Tensor>,
    i0: c_int,
    i1: c_int,
    i2: c_int,
    i3: c_int,
    value: i32,
) {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { Element::at(*tensor, [i0, i1, i2, i3]) }.set(value.into());
}

/// A new `F32` scalar, in a context that allocates.
#[export]
pub unsafe extern "C" fn ggml_new_f32(ctx: Arg<Context>, value: f32) -> Tensor {
    // SAFETY: the caller passes a context whose tensors are in host memory.
    unsafe { fill(ctx.tensor(ggml_type::F32, [1; 4]), value.into()) }
}

/// Sets every value, and returns the tensor.
#[export]
pub unsafe extern "C" fn ggml_set_f32(tensor: Arg<Tensor>, value: f32) -> Tensor {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { fill(*tensor, value.into()) }
}

/// Value number `i`, counting along the first dimension first.
#[export]
pub unsafe extern "C" fn ggml_get_f32_1d(tensor: ConstArg<Tensor>, i: c_int) -> f32 {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { Element::at_flat_index(*tensor, i.into()) }.get() as f32
}

/// Sets value number `i`, counting along the first dimension first.
#[export]
pub unsafe extern "C" fn ggml_set_f32_1d(tensor: ConstArg<Tensor>, i: c_int, value: f32) {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { Element::at_flat_index(*tensor, i.into()) }.set(value.into());
}

/// The value at these coordinates.
#[export]
pub unsafe extern "C" fn ggml_get_f32_nd(tensor: ConstArg<Tensor>, i0: c_int, i1: c_int, i2: c_int, i3: c_int) -> f32 {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { Element::at(*tensor, [i0, i1, i2, i3]) }.get() as f32
}

/// Sets the value at these coordinates.
#[export]
pub unsafe extern "C" fn ggml_set_f32_nd(
    tensor: ConstArg<Tensor>,
    i0: c_int,
    i1: c_int,
    i2: c_int,
    i3: c_int,
    value: f32,
) {
    // SAFETY: the caller passes a tensor in host memory.
    unsafe { Element::at(*tensor, [i0, i1, i2, i3]) }.set(value.into());
}
