//! The table of tensors.

use ggml_core::gguf::File;
use ggml_gguf::TensorInfo;

use super::or_abort;
use crate::prelude::*;

fn entry(file: &File, id: i64) -> (&TensorInfo, &ggml_tensor) {
    let both = file.header.tensors().get(id as usize).zip(file.tensors().get(id as usize));
    both.unwrap_or_else(|| abort!("the file has no tensor number {id}"))
}

/// How many tensors there are.
#[export]
pub extern "C" fn gguf_get_n_tensors(ctx: Arg<&File>) -> i64 {
    ctx.tensors().len() as i64
}

/// The number of a tensor, or -1.
#[export]
pub extern "C" fn gguf_find_tensor(ctx: Arg<&File>, name: Arg<Text>) -> i64 {
    ctx.header.tensor_index(name.bytes()).map_or(-1, |index| index as i64)
}

/// Where a tensor's data is, in bytes from `gguf_get_data_offset`.
#[export]
pub extern "C" fn gguf_get_tensor_offset(ctx: Arg<&File>, tensor_id: i64) -> usize {
    entry(&ctx, tensor_id).0.offset
}

/// A tensor's name, which lasts until a tensor is added.
#[export]
pub extern "C" fn gguf_get_tensor_name(ctx: Arg<&File>, tensor_id: i64) -> *const c_char {
    entry(&ctx, tensor_id).1.name.as_ptr()
}

/// A tensor's four lengths, which last until a tensor is added.
#[export]
pub extern "C" fn gguf_get_tensor_ne(ctx: Arg<&File>, tensor_id: i64) -> *const i64 {
    entry(&ctx, tensor_id).1.ne.as_ptr()
}

/// A tensor's type.
#[export]
pub extern "C" fn gguf_get_tensor_type(ctx: Arg<&File>, tensor_id: i64) -> CEnum<ggml_type> {
    entry(&ctx, tensor_id).0.ty.into()
}

/// The bytes of a tensor's data.
#[export]
pub extern "C" fn gguf_get_tensor_size(ctx: Arg<&File>, tensor_id: i64) -> usize {
    entry(&ctx, tensor_id).0.n_bytes
}

/// Appends a tensor, whose name must be new. Its data is not read until the file is written.
#[export]
pub extern "C" fn gguf_add_tensor(mut ctx: Arg<&mut File>, tensor: ConstArg<Tensor>) {
    or_abort(ctx.add_tensor(*tensor));
}

/// Changes a tensor's type, which moves the tensors after it. Its data is not converted.
#[export]
pub extern "C" fn gguf_set_tensor_type(mut ctx: Arg<&mut File>, name: Arg<Text>, r#type: CEnum<ggml_type>) {
    or_abort(ctx.set_tensor_type(ggml_gguf::Text::new(name.bytes()).as_bytes(), known(r#type)));
}

/// Says where in host memory a tensor's data is to be read from when the file is written.
#[export]
pub unsafe extern "C" fn gguf_set_tensor_data(mut ctx: Arg<&mut File>, name: Arg<Text>, data: *const c_void) {
    // SAFETY: the header demands that `data` hold the tensor's bytes until the file is written.
    or_abort(unsafe { ctx.set_tensor_data(ggml_gguf::Text::new(name.bytes()).as_bytes(), data.cast()) });
}
