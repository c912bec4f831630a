//! Questions about a tensor, its name and its flags.

use ggml_core::{graph, tensor as marks};

use crate::prelude::*;

/// The number of elements.
#[export]
pub extern "C-unwind" fn ggml_nelements(tensor: ConstArg<Tensor>) -> i64 {
    tensor.n_elements() as i64
}

/// The number of rows, over all higher dimensions.
#[export]
pub extern "C-unwind" fn ggml_nrows(tensor: ConstArg<Tensor>) -> i64 {
    tensor.n_rows() as i64
}

/// Bytes from the first element to the end of the last, gaps included.
#[export]
pub extern "C-unwind" fn ggml_nbytes(tensor: ConstArg<Tensor>) -> usize {
    tensor.n_bytes()
}

/// `ggml_nbytes`, rounded up to `GGML_MEM_ALIGN`.
#[export]
pub extern "C-unwind" fn ggml_nbytes_pad(tensor: ConstArg<Tensor>) -> usize {
    tensor.n_bytes().next_multiple_of(GGML_MEM_ALIGN)
}

/// Bytes in one element, or in one block of a quantized type.
#[export]
pub extern "C-unwind" fn ggml_element_size(tensor: ConstArg<Tensor>) -> usize {
    tensor.ty().block_bytes()
}

/// Dimensions up to the last that is longer than 1. A scalar has one.
#[export]
pub extern "C-unwind" fn ggml_n_dims(tensor: ConstArg<Tensor>) -> c_int {
    tensor.n_dims() as c_int
}

/// Whether neighbours in a row are further apart than rows.
#[export]
pub extern "C-unwind" fn ggml_is_transposed(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_transposed()
}

/// Whether any dimension has a larger stride than the next.
#[export]
pub extern "C-unwind" fn ggml_is_permuted(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_permuted()
}

/// Whether it has no elements.
#[export]
pub extern "C-unwind" fn ggml_is_empty(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_empty()
}

/// Whether it lies in the memory of another tensor.
#[export]
pub extern "C-unwind" fn ggml_is_view(tensor: ConstArg<Tensor>) -> bool {
    tensor.view_src().is_some()
}

/// Whether it has exactly one element.
#[export]
pub extern "C-unwind" fn ggml_is_scalar(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_scalar()
}

/// Whether it is one row.
#[export]
pub extern "C-unwind" fn ggml_is_vector(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_vector()
}

/// Whether it has at most two dimensions.
#[export]
pub extern "C-unwind" fn ggml_is_matrix(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_matrix()
}

/// Whether it has at most three dimensions.
#[export]
pub extern "C-unwind" fn ggml_is_3d(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_3d()
}

/// Whether the elements lie in order with no gaps.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous()
}

/// The same as `ggml_is_contiguous`.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous_0(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous()
}

/// Like `ggml_is_contiguous`, but dimension 1 may have any stride.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous_1(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous_from(1)
}

/// Like `ggml_is_contiguous`, but dimensions 1 and 2 may have any stride.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous_2(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous_from(2)
}

/// Whether each row is contiguous.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous_to_1(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous_to(1)
}

/// Whether each matrix is contiguous.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous_to_2(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous_to(2)
}

/// Whether each block of three dimensions is contiguous.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous_to_3(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous_to(3)
}

/// Whether the elements leave no gaps, in whatever order.
#[export]
pub extern "C-unwind" fn ggml_is_contiguously_allocated(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguously_allocated()
}

/// Whether an image of shape `[width, height, channels]` is stored with its channels innermost.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous_channels(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous_channels()
}

/// Whether each row is contiguous.
#[export]
pub extern "C-unwind" fn ggml_is_contiguous_rows(tensor: ConstArg<Tensor>) -> bool {
    tensor.is_contiguous_rows()
}

/// Whether `ne` is equal.
#[export]
pub extern "C-unwind" fn ggml_are_same_shape(t0: ConstArg<Tensor>, t1: ConstArg<Tensor>) -> bool {
    t0.same_shape(*t1)
}

/// Whether `nb` is equal.
#[export]
pub extern "C-unwind" fn ggml_are_same_stride(t0: ConstArg<Tensor>, t1: ConstArg<Tensor>) -> bool {
    t0.nb() == t1.nb()
}

/// Whether whole copies of `t0` tile `t1`.
#[export]
pub extern "C-unwind" fn ggml_can_repeat(t0: ConstArg<Tensor>, t1: ConstArg<Tensor>) -> bool {
    t0.can_repeat(*t1)
}

/// The coordinates of element number `i`. Any of the four places may be NULL.
#[export]
pub extern "C-unwind" fn ggml_unravel_index(
    tensor: ConstArg<Tensor>,
    i: i64,
    i0: Out<i64>,
    i1: Out<i64>,
    i2: Out<i64>,
    i3: Out<i64>,
) {
    let mut rest = i;
    for (place, len) in [i0, i1, i2].into_iter().zip(tensor.ne().map(|len| len.max(1) as i64)) {
        store(place, rest % len);
        rest /= len;
    }
    store(i3, rest);
}

fn name_of<E: Enumeration>(value: CEnum<E>, name: impl Fn(E) -> &'static std::ffi::CStr) -> *const c_char {
    value.get().map_or(c"?", name).as_ptr()
}

/// The enumerator's name without its prefix.
#[export]
pub extern "C-unwind" fn ggml_op_name(op: CEnum<ggml_op>) -> *const c_char {
    name_of(op, ggml_op::c_name)
}

/// A formula such as `x+y`, or else the operator's name.
#[export]
pub extern "C-unwind" fn ggml_op_symbol(op: CEnum<ggml_op>) -> *const c_char {
    name_of(op, graph::symbol)
}

/// The enumerator's name without its prefix.
#[export]
pub extern "C-unwind" fn ggml_unary_op_name(op: CEnum<ggml_unary_op>) -> *const c_char {
    name_of(op, ggml_unary_op::c_name)
}

/// The enumerator's name without its prefix.
#[export]
pub extern "C-unwind" fn ggml_glu_op_name(op: CEnum<ggml_glu_op>) -> *const c_char {
    name_of(op, ggml_glu_op::c_name)
}

/// The name of the tensor's operator or, for `UNARY` and `GLU`, of its function.
#[export]
pub extern "C-unwind" fn ggml_op_desc(t: ConstArg<Tensor>) -> *const c_char {
    t.op_name().as_ptr()
}

/// The function of a `UNARY` node.
#[export]
pub extern "C-unwind" fn ggml_get_unary_op(tensor: ConstArg<Tensor>) -> CEnum<ggml_unary_op> {
    tensor.unary_op().unwrap_or_else(|| abort!("{:?} is not a UNARY node", *tensor)).into()
}

/// The function of a `GLU` node.
#[export]
pub extern "C-unwind" fn ggml_get_glu_op(tensor: ConstArg<Tensor>) -> CEnum<ggml_glu_op> {
    tensor.glu_op().unwrap_or_else(|| abort!("{:?} is not a GLU node", *tensor)).into()
}

/// The field `data`.
#[export]
pub extern "C-unwind" fn ggml_get_data(tensor: ConstArg<Tensor>) -> *mut c_void {
    tensor.data().cast()
}

/// The field `data` of a tensor of `F32`.
#[export]
pub extern "C-unwind" fn ggml_get_data_f32(tensor: ConstArg<Tensor>) -> *mut f32 {
    tensor.data().cast()
}

/// The field `name`.
#[export]
pub extern "C-unwind" fn ggml_get_name(tensor: ConstArg<Tensor>) -> *const c_char {
    tensor.as_ptr().wrapping_byte_add(std::mem::offset_of!(ggml_tensor, name)).cast()
}

/// Names the tensor with up to 63 bytes of `name`, and returns it.
#[export]
pub extern "C-unwind" fn ggml_set_name(tensor: Arg<Tensor>, name: Arg<Text>) -> Tensor {
    tensor.set_name(Name::new(name.bytes()));
    *tensor
}

/// Marks a tensor that the caller sets before each computation, so that it has its memory from the start.
#[export]
pub extern "C-unwind" fn ggml_set_input(tensor: Arg<Tensor>) {
    marks::mark_input(*tensor);
}

/// Marks a tensor that the caller reads after the computation, so that its memory is never reused.
#[export]
pub extern "C-unwind" fn ggml_set_output(tensor: Arg<Tensor>) {
    marks::mark_output(*tensor);
}

/// Marks a tensor that training changes.
#[export]
pub extern "C-unwind" fn ggml_set_param(tensor: Arg<Tensor>) {
    marks::mark_parameter(*tensor);
}

/// Marks a scalar that training lowers. Several losses add up.
#[export]
pub extern "C-unwind" fn ggml_set_loss(tensor: Arg<Tensor>) {
    marks::mark_loss(*tensor);
}

/// Sets every byte of the tensor's data to 0, at once, and returns the tensor.
#[export]
pub extern "C-unwind" fn ggml_set_zero(tensor: Arg<Tensor>) -> Tensor {
    marks::zero(*tensor);
    *tensor
}
