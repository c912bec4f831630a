//! The fields of a tensor.

use std::ffi::{CStr, c_char, c_void};
use std::fmt;

use crate::*;

handle! {
    /// A tensor. Its context owns it.
    pub struct Tensor(ggml_tensor);
}

impl Tensor {
    /// A copy of the whole struct.
    #[inline]
    pub fn read(self) -> ggml_tensor {
        // SAFETY: a handle's pointer is valid.
        unsafe { self.0.read() }
    }

    #[inline]
    pub fn ty(self) -> ggml_type {
        field!(self.r#type).get().expect("a tensor has a valid type")
    }

    #[inline]
    pub fn op(self) -> ggml_op {
        field!(self.op).get().expect("a tensor has a valid operator")
    }

    /// Elements along each dimension.
    #[inline]
    pub fn ne(self) -> [usize; GGML_MAX_DIMS] {
        field!(self.ne).map(|len| len as usize)
    }

    /// Bytes between neighbours along each dimension.
    #[inline]
    pub fn nb(self) -> [usize; GGML_MAX_DIMS] {
        field!(self.nb)
    }

    /// Every source slot, the empty ones too.
    #[inline]
    pub fn src_slots(self) -> [Option<Tensor>; GGML_MAX_SRC] {
        // SAFETY: what a valid tensor leads to is valid.
        field!(self.src).map(|src| unsafe { Self::from_raw(src) })
    }

    #[inline]
    pub fn src(self, index: usize) -> Option<Tensor> {
        let src = field!(self.src[index]);
        // SAFETY: what a valid tensor leads to is valid.
        unsafe { Self::from_raw(src) }
    }

    /// The sources that are present.
    #[inline]
    pub fn sources(self) -> impl Iterator<Item = Tensor> + Clone {
        (0..GGML_MAX_SRC).filter_map(move |index| self.src(index))
    }

    #[inline]
    pub fn op_params(self) -> [i32; 16] {
        field!(self.op_params)
    }

    /// The function of a custom operator, with its settings.
    ///
    /// # Safety
    /// `F` must be the function type of this tensor's operator.
    pub unsafe fn custom_params<F: Copy>(self) -> ggml_custom_op_params<F> {
        let params = self.op_params();
        // SAFETY: the builders of custom operators store this struct at the start of `op_params`.
        unsafe { params.as_ptr().cast::<ggml_custom_op_params<F>>().read_unaligned() }
    }

    /// `None` unless the operator is `UNARY`.
    #[inline]
    pub fn unary_op(self) -> Option<ggml_unary_op> {
        if self.op() == ggml_op::UNARY { ggml_unary_op::from_int(self.op_params()[0]) } else { None }
    }

    /// `None` unless the operator is `GLU`.
    #[inline]
    pub fn glu_op(self) -> Option<ggml_glu_op> {
        if self.op() == ggml_op::GLU { ggml_glu_op::from_int(self.op_params()[0]) } else { None }
    }

    /// The operator's name, or that of the function for `UNARY` and `GLU`.
    pub fn op_name(self) -> &'static CStr {
        let function = self.unary_op().map(ggml_unary_op::c_name).or(self.glu_op().map(ggml_glu_op::c_name));
        function.unwrap_or(self.op().c_name())
    }

    #[inline]
    pub fn flags(self) -> i32 {
        field!(self.flags)
    }

    #[inline]
    pub fn has_flag(self, flag: ggml_tensor_flag) -> bool {
        self.flags() & flag as i32 != 0
    }

    #[inline]
    pub fn name(self) -> Name {
        Name::new(&field!(self.name).map(|byte| byte.to_ne_bytes()[0]))
    }

    /// Null until the tensor is allocated, and a host address only in host memory.
    #[inline]
    pub fn data(self) -> *mut u8 {
        field!(self.data).cast()
    }

    #[inline]
    pub fn buffer(self) -> ggml_backend_buffer_t {
        field!(self.buffer)
    }

    #[inline]
    pub fn extra(self) -> *mut c_void {
        field!(self.extra)
    }

    /// The tensor whose memory this one shares.
    #[inline]
    pub fn view_src(self) -> Option<Tensor> {
        let owner = field!(self.view_src);
        // SAFETY: what a valid tensor leads to is valid.
        unsafe { Self::from_raw(owner) }
    }

    #[inline]
    pub fn view_offs(self) -> usize {
        field!(self.view_offs)
    }

    /// The tensor that owns this one's memory: its `view_src`, or itself.
    #[inline]
    pub fn owner(self) -> Tensor {
        self.view_src().unwrap_or(self)
    }

    #[inline]
    pub fn set_op(self, op: ggml_op) {
        // SAFETY: a handle's struct is valid, and a backend checks a node before it computes it.
        unsafe { (*self.as_ptr()).op = op.into() };
    }

    /// # Safety
    /// The elements must lie in the tensor's memory, if it has any.
    #[inline]
    pub unsafe fn set_shape(self, ne: [usize; GGML_MAX_DIMS], nb: [usize; GGML_MAX_DIMS]) {
        // SAFETY: a handle's struct is valid, and the caller keeps the shape inside the tensor's memory.
        unsafe {
            (*self.as_ptr()).ne = ne.map(|len| len as i64);
            (*self.as_ptr()).nb = nb;
        }
    }

    #[inline]
    pub fn set_src(self, index: usize, src: Option<Tensor>) {
        // SAFETY: a handle's struct is valid, and so is the source.
        unsafe { (*self.as_ptr()).src[index] = Self::ptr_or_null(src) };
    }

    #[inline]
    pub fn set_op_params(self, params: [i32; 16]) {
        // SAFETY: a handle's struct is valid, and a backend checks a node before it computes it.
        unsafe { (*self.as_ptr()).op_params = params };
    }

    #[inline]
    pub fn set_flags(self, flags: i32) {
        // SAFETY: a handle's struct is valid, and so is any value of this field.
        unsafe { (*self.as_ptr()).flags = flags };
    }

    #[inline]
    pub fn add_flag(self, flag: ggml_tensor_flag) {
        self.set_flags(self.flags() | flag as i32);
    }

    /// Keeps the first 63 bytes.
    #[inline]
    pub fn set_name(self, name: impl AsRef<[u8]>) {
        // SAFETY: a handle's struct is valid, and the name ends with a NUL.
        unsafe { (*self.as_ptr()).name = Name::new(name.as_ref()).bytes.map(|byte| byte as c_char) };
    }

    /// Gives the tensor memory, or takes it away with two null pointers.
    ///
    /// # Safety
    /// `data` must address the tensor's bytes in `buffer`, or in host memory if that is null, while they are in use.
    #[inline]
    pub unsafe fn set_storage(self, buffer: ggml_backend_buffer_t, data: *mut u8) {
        // SAFETY: a handle's struct is valid, and the caller vouches for the memory.
        unsafe {
            (*self.as_ptr()).buffer = buffer;
            (*self.as_ptr()).data = data.cast();
        }
    }
}

/// As in `'name' f32[4096, 7]`.
impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} {}{:?}", self.name(), self.ty(), &(*self).ne()[..self.n_dims()])
    }
}
