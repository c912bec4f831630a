//! Operators that call the caller's functions.

use ::ggml_backend::require;
use ggml_abi::*;

use super::Target;
use crate::Context;

impl Context {
    /// A custom operator whose result has the type and shape of its first source.
    ///
    /// # Safety
    /// As for [`custom`](Self::custom).
    pub unsafe fn map_custom<F: Copy>(
        self,
        op: ggml_op,
        first: Tensor,
        others: &[Option<Tensor>],
        call: ggml_custom_op_params<F>,
        target: Target,
    ) -> Tensor {
        let result = match target {
            Target::New => self.tensor_like(first),
            Target::InPlace => self.view_tensor(first),
        };
        // SAFETY: the caller has promised what `custom` asks of the function.
        unsafe { Self::custom(result, op, &[&[Some(first)], others].concat(), call) }
    }

    /// Makes `result` the result of a custom operator.
    ///
    /// # Safety
    /// `F` must be the operator's function type, and the function must be sound to call whenever the node is computed.
    pub unsafe fn custom<F: Copy>(
        result: Tensor,
        op: ggml_op,
        sources: &[Option<Tensor>],
        call: ggml_custom_op_params<F>,
    ) -> Tensor {
        const { assert!(size_of::<ggml_custom_op_params<F>>() <= GGML_MAX_OP_PARAMS) };
        let n_tasks = call.n_tasks;
        require!(sources.len() <= GGML_MAX_SRC, "a node cannot have {} sources", sources.len());
        require!(op == ggml_op::CUSTOM || n_tasks > 0 || n_tasks == GGML_N_TASKS_MAX, "n_tasks cannot be {n_tasks}");
        let mut params = [0; 16];
        let place = params.as_mut_ptr().cast::<ggml_custom_op_params<F>>();
        // SAFETY: the struct fits. Writing it field by field leaves its padding zero.
        unsafe {
            (&raw mut (*place).fun).write_unaligned(call.fun);
            (&raw mut (*place).n_tasks).write_unaligned(call.n_tasks);
            (&raw mut (*place).userdata).write_unaligned(call.userdata);
        }
        result.set_op(op);
        result.set_op_params(params);
        for (index, &source) in sources.iter().enumerate() {
            result.set_src(index, source);
        }
        result
    }
}
