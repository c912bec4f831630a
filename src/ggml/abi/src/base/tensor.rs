//! Tensors and the contexts that hold them.

use std::ffi::{c_char, c_void};
use std::ptr;

use crate::{CEnum, ggml_backend_buffer, ggml_op, ggml_type};

/// Dimensions of a tensor.
pub const GGML_MAX_DIMS: usize = 4;
/// A bound on trainable tensors that old programs size arrays by.
pub const GGML_MAX_PARAMS: usize = 2048;
/// Sources of a tensor.
pub const GGML_MAX_SRC: usize = 10;
/// Bytes of an operator's options.
pub const GGML_MAX_OP_PARAMS: usize = 64;
/// Bytes of a tensor's name, with the final NUL.
pub const GGML_MAX_NAME: usize = 64;
/// Nodes in a graph from `ggml_new_graph`.
pub const GGML_DEFAULT_GRAPH_SIZE: usize = 2048;
/// The alignment of everything in a context.
pub const GGML_MEM_ALIGN: usize = 16;

/// What a context holds.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_object_type {
    TENSOR,
    GRAPH,
    WORK_BUFFER,
}

crate::enumeration!(ggml_object_type: TENSOR GRAPH WORK_BUFFER);

/// The bits of `ggml_tensor::flags`.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_tensor_flag {
    /// Set by the caller before a computation, so it gets its memory first.
    INPUT = 1,
    /// Read by the caller afterwards, so its memory is never reused.
    OUTPUT = 2,
    /// Changed by training.
    PARAM = 4,
    /// A term of the loss that training lowers.
    LOSS = 8,
    /// Needed for a result. Backends skip nodes without it.
    COMPUTE = 16,
}

crate::enumeration!(ggml_tensor_flag: INPUT OUTPUT PARAM LOSS COMPUTE);

/// The settings of a context.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_init_params {
    /// Bytes of memory for tensors and graphs. It never grows.
    pub mem_size: usize,
    /// That memory, aligned to `GGML_MEM_ALIGN`, or NULL to have it allocated.
    pub mem_buffer: *mut c_void,
    /// Hold only the descriptions of tensors, and leave their data to a backend's buffers.
    pub no_alloc: bool,
}

/// An array of up to four dimensions, and the operator that computes it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_tensor {
    pub r#type: CEnum<ggml_type>,
    /// The buffer that `data` lies in, if it lies in one.
    pub buffer: *mut ggml_backend_buffer,
    /// Elements along each dimension, the fastest-varying first.
    pub ne: [i64; GGML_MAX_DIMS],
    /// Bytes between neighbours along each dimension. `nb[0]` steps over a whole block.
    pub nb: [usize; GGML_MAX_DIMS],
    pub op: CEnum<ggml_op>,
    /// The operator's options, as integers or the bits of floats.
    pub op_params: [i32; 16],
    /// A set of `ggml_tensor_flag`.
    pub flags: i32,
    /// The operator's operands. Optional ones leave gaps.
    pub src: [*mut ggml_tensor; GGML_MAX_SRC],
    /// The tensor whose memory this one shares, which is not a view itself.
    pub view_src: *mut ggml_tensor,
    /// Where in that memory this tensor starts, in bytes.
    pub view_offs: usize,
    /// An address that only `buffer` can interpret, unless that is host memory.
    pub data: *mut c_void,
    pub name: [c_char; GGML_MAX_NAME],
    /// For the use of `buffer`.
    pub extra: *mut c_void,
    pub padding: [c_char; 8],
}

impl ggml_tensor {
    /// A contiguous tensor with no name, operator or data.
    #[inline]
    pub fn new(ty: ggml_type, ne: [usize; GGML_MAX_DIMS]) -> Self {
        Self {
            r#type: ty.into(),
            buffer: ptr::null_mut(),
            ne: ne.map(|len| len as i64),
            nb: ty.strides(ne),
            op: ggml_op::NONE.into(),
            op_params: [0; 16],
            flags: 0,
            src: [ptr::null_mut(); GGML_MAX_SRC],
            view_src: ptr::null_mut(),
            view_offs: 0,
            data: ptr::null_mut(),
            name: [0; GGML_MAX_NAME],
            extra: ptr::null_mut(),
            padding: [0; 8],
        }
    }
}

pub type ggml_tensor_t = *mut ggml_tensor;

/// Sixteen bytes that tell one kind of backend from another.
pub type ggml_guid = [u8; 16];
pub type ggml_guid_t = *mut ggml_guid;
