//! cuBLASLt, where the machine has it. It multiplies f16 matrices for one variant of mul_mat.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use ggml_gpu::View;
use ggml_gpu::driver::{Error, Result};
use libloading::Library;

use crate::api::CUstream_st;
use crate::context::Handle;
use crate::libraries::CUBLAS_LT;

/// The file of a call that goes to the library. Its operands are those of [`Gemm`], in that order.
pub const CALL: &str = "cuBLASLt";

const CUDA_R_32F: c_int = 0;
const CUDA_R_16F: c_int = 2;
const CUBLAS_COMPUTE_32F: c_int = 68;
const CUBLAS_OP_T: c_int = 1;
const CUBLASLT_MATMUL_DESC_TRANSA: c_int = 3;

type Pointer = *mut c_void;
type Destroy = unsafe extern "C" fn(Pointer) -> c_int;

/// The library's functions, as `cublasLt.h` declares them. A device address is a `u64`.
pub struct CublasLt {
    create: unsafe extern "C" fn(*mut Pointer) -> c_int,
    create_operation: unsafe extern "C" fn(*mut Pointer, c_int, c_int) -> c_int,
    set_attribute: unsafe extern "C" fn(Pointer, c_int, &c_int, usize) -> c_int,
    destroy_operation: Destroy,
    create_layout: unsafe extern "C" fn(*mut Pointer, c_int, u64, u64, i64) -> c_int,
    destroy_layout: Destroy,
    matmul: Matmul,
}

#[rustfmt::skip]
type Matmul = unsafe extern "C" fn(
    handle: Pointer, operation: Pointer, alpha: &f32, a: u64, a_layout: Pointer, b: u64, b_layout: Pointer,
    beta: &f32, c: u64, c_layout: Pointer, d: u64, d_layout: Pointer,
    algorithm: *const c_void, workspace: u64, workspace_bytes: usize, stream: *mut CUstream_st,
) -> c_int;

/// All are contiguous matrices.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub weights: View,
    pub activations: View,
    pub sums: View,
    pub workspace: View,
}

/// The library's handle for one device. It is never destroyed.
#[derive(Clone, Copy)]
pub struct Multiplier {
    library: &'static CublasLt,
    handle: Handle<c_void>,
}

struct Descriptor {
    pointer: Pointer,
    destroy: Destroy,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and queued work does not use it.
        unsafe { (self.destroy)(self.pointer) };
    }
}

fn check(status: c_int) -> Result {
    const CUBLAS_STATUS_ALLOC_FAILED: c_int = 3;
    match status {
        0 => Ok(()),
        CUBLAS_STATUS_ALLOC_FAILED => Err(Error::OutOfMemory),
        _ => Err(Error::Other(format!("cuBLASLt gave status {status}"))),
    }
}

fn created(create: impl FnOnce(*mut Pointer) -> c_int) -> Result<Pointer> {
    let mut pointer = ptr::null_mut();
    check(create(&mut pointer)).map(|()| pointer)
}

/// The library of one major version. It is large, so it is loaded only when a prompt needs it.
pub struct LazyCublasLt {
    major: c_int,
    loaded: OnceLock<Option<&'static CublasLt>>,
}

impl LazyCublasLt {
    pub fn new(major: c_int) -> Self {
        Self { major, loaded: OnceLock::new() }
    }

    pub fn get(&self) -> Option<&'static CublasLt> {
        *self.loaded.get_or_init(|| {
            // SAFETY: the system's cuBLASLt, or the one that the user names, is trusted.
            let open = |path| unsafe { Library::new(path) }.ok();
            let library = CUBLAS_LT.search_paths(self.major).into_iter().find_map(open)?;
            CublasLt::of(Box::leak(Box::new(library))).ok().map(|functions| &*Box::leak(Box::new(functions)))
        })
    }
}

impl CublasLt {
    fn of(library: &'static Library) -> Result<Self, libloading::Error> {
        // SAFETY: the functions have the fields' types, and the library is never closed.
        unsafe {
            Ok(Self {
                create: *library.get("cublasLtCreate")?,
                create_operation: *library.get("cublasLtMatmulDescCreate")?,
                set_attribute: *library.get("cublasLtMatmulDescSetAttribute")?,
                destroy_operation: *library.get("cublasLtMatmulDescDestroy")?,
                create_layout: *library.get("cublasLtMatrixLayoutCreate")?,
                destroy_layout: *library.get("cublasLtMatrixLayoutDestroy")?,
                matmul: *library.get("cublasLtMatmul")?,
            })
        }
    }

    /// For the device whose context is the thread's.
    pub fn multiplier(&'static self) -> Result<Multiplier> {
        // SAFETY: the call stores its result.
        let handle = created(|handle| unsafe { (self.create)(handle) })?;
        Ok(Multiplier { library: self, handle: Handle(handle) })
    }

    /// cuBLASLt's columns are ggml's rows.
    fn layout(&self, ty: c_int, matrix: View) -> Result<Descriptor> {
        let [len, count] = [matrix.ne[0], matrix.n_rows()].map(|side| side as u64);
        // SAFETY: the call stores its result.
        let pointer = created(|layout| unsafe { (self.create_layout)(layout, ty, len, count, len as i64) })?;
        Ok(Descriptor { pointer, destroy: self.destroy_layout })
    }
}

impl Multiplier {
    /// Queues the product. The context must be the thread's.
    ///
    /// # Safety
    /// The operands' memory must last until the work is done.
    pub unsafe fn multiply(self, gemm: &Gemm, stream: Handle<CUstream_st>) -> Result {
        let library = self.library;
        // SAFETY: the call stores its result.
        let pointer = created(|it| unsafe { (library.create_operation)(it, CUBLAS_COMPUTE_32F, CUDA_R_32F) })?;
        let operation = Descriptor { pointer, destroy: library.destroy_operation };
        let weights = library.layout(CUDA_R_16F, gemm.weights)?;
        let activations = library.layout(CUDA_R_16F, gemm.activations)?;
        let sums = library.layout(CUDA_R_32F, gemm.sums)?;
        // SAFETY: the descriptors are the library's and describe the operands, which the caller keeps. With no
        // algorithm, the library chooses one.
        unsafe {
            let attribute = CUBLASLT_MATMUL_DESC_TRANSA;
            check((library.set_attribute)(operation.pointer, attribute, &CUBLAS_OP_T, size_of::<c_int>()))?;
            check((library.matmul)(
                self.handle.0,
                operation.pointer,
                &1.0,
                gemm.weights.address,
                weights.pointer,
                gemm.activations.address,
                activations.pointer,
                &0.0,
                gemm.sums.address,
                sums.pointer,
                gemm.sums.address,
                sums.pointer,
                ptr::null(),
                gemm.workspace.address,
                gemm.workspace.n_bytes(),
                stream.0,
            ))
        }
    }
}
