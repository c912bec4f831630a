//! Small graphs on seeded operands.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;

use anyhow::{Result, ensure};
use ggml_abi::{Tensor, ggml_context, ggml_init_params, ggml_status, ggml_type};

use super::api::{Api, Backend, Owned, Pointer};

/// Calls `ggml_NAME` in a builder's context.
macro_rules! op {
    ($builder:expr, $name:ident $(, $argument:expr)*) => {
        // SAFETY: the operands are the context's. Their shapes are fixed here, and suit the operator.
        unsafe { ($builder.api.$name)(*$builder.context $(, $argument)*) }
    };
}
pub(super) use op;

/// Numbers from -1 to 1, encoded. The same seed gives the same ones.
pub fn seeded(ty: ggml_type, len: usize, seed: u64, factor: f32) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
    let states = std::iter::successors(Some(seed), next).skip(2).take(len);
    let values: Vec<f32> = states.map(|state| factor * ((state >> 40) as f32 / (1 << 23) as f32 - 1.0)).collect();
    let mut bytes = vec![0; ty.row_bytes(len)];
    ggml_quant::encode(ty, &values, &mut bytes, None);
    bytes
}

pub struct Builder<'a> {
    pub api: &'a Api,
    pub context: Owned<ggml_context>,
    operands: RefCell<Vec<(Tensor, Vec<u8>)>>,
}

/// A graph in a backend's memory.
pub struct AllocatedGraph<'a> {
    _memory: Owned<c_void>,
    builder: Builder<'a>,
    backend: &'a Backend,
    graph: Pointer,
    result: Tensor,
}

impl<'a> Builder<'a> {
    pub fn new(api: &'a Api) -> Result<Self> {
        let params = ggml_init_params { mem_size: 1 << 20, mem_buffer: ptr::null_mut(), no_alloc: true };
        // SAFETY: the context is new.
        let context = unsafe { Owned::new((api.ggml_init)(params), api.ggml_free, "out of memory") }?;
        Ok(Self { api, context, operands: RefCell::default() })
    }

    /// Its bytes will be 0x3c, which is a small number in any float.
    pub fn blank(&self, ty: ggml_type, shape: &[usize]) -> Tensor {
        op!(self, ggml_new_tensor, ty, 4, &std::array::from_fn(|axis| shape.get(axis).map_or(1, |&len| len as i64)))
    }

    pub fn any(&self, ty: ggml_type, shape: &[usize]) -> Tensor {
        let tensor = self.blank(ty, shape);
        let mut operands = self.operands.borrow_mut();
        let bytes = seeded(ty, shape.iter().product(), operands.len() as u64, 1.0);
        operands.push((tensor, bytes));
        tensor
    }

    /// Numbers below a limit, which do not repeat until all have come. The limit is no multiple of 7.
    pub fn indices(&self, limit: usize, shape: &[usize]) -> Tensor {
        let tensor = self.blank(ggml_type::I32, shape);
        let indices = (0..shape.iter().product()).map(|at: usize| (7 * at % limit) as i32);
        self.operands.borrow_mut().push((tensor, indices.flat_map(i32::to_ne_bytes).collect()));
        tensor
    }

    /// `None` if the backend does not have the last operator.
    pub fn allocate(self, result: Tensor, backend: &'a Backend) -> Result<Option<AllocatedGraph<'a>>> {
        let api = self.api;
        // SAFETY: all tensors are the context's, and each operand's bytes have its size.
        unsafe {
            if !(api.ggml_backend_supports_op)(**backend, result) {
                return Ok(None);
            }
            let graph = (api.ggml_new_graph)(*self.context);
            (api.ggml_build_forward_expand)(graph, result);
            let memory = (api.ggml_backend_alloc_ctx_tensors)(*self.context, **backend);
            let memory = Owned::new(memory, api.ggml_backend_buffer_free, "out of memory")?;
            (api.ggml_backend_buffer_clear)(*memory, 0x3c);
            for (tensor, bytes) in self.operands.take() {
                (api.ggml_backend_tensor_set)(tensor, bytes.as_ptr(), 0, bytes.len());
            }
            Ok(Some(AllocatedGraph { _memory: memory, builder: self, backend, graph, result }))
        }
    }
}

impl AllocatedGraph<'_> {
    /// Computes the graph some times in a row, and waits for that.
    pub fn run(&self, times: usize) -> Result<()> {
        let api = self.builder.api;
        // SAFETY: the graph's tensors are in the backend's memory.
        let is_done = unsafe {
            let compute = |_| (api.ggml_backend_graph_compute_async)(**self.backend, self.graph).get();
            let is_done = (0..times).map(compute).all(|status| status == Some(ggml_status::SUCCESS));
            (api.ggml_backend_synchronize)(**self.backend);
            is_done
        };
        ensure!(is_done, "the computation failed");
        Ok(())
    }

    /// The result must be contiguous.
    pub fn result(&self) -> Vec<f32> {
        let ty = self.result.ty();
        let mut bytes = vec![0; self.result.n_bytes()];
        // SAFETY: that is the tensor's size.
        unsafe { (self.builder.api.ggml_backend_tensor_get)(self.result, bytes.as_mut_ptr(), 0, bytes.len()) };
        if ty == ggml_type::I32 {
            return bytes.as_chunks().0.iter().map(|&word| i32::from_ne_bytes(word) as f32).collect();
        }
        let mut values = vec![0.0; self.result.ne().iter().product()];
        ggml_quant::decode(ty, &bytes, &mut values);
        values
    }
}
