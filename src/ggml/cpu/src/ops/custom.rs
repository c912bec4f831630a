//! Custom operators, which call a function of the program's, and `SLEEP`.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

use ggml_abi::{Tensor, ggml_custom_op_t, ggml_custom1_op_t, ggml_custom2_op_t, ggml_custom3_op_t, ggml_op};
use ggml_backend::exception::{MayThrow, catch};
use ggml_ops::Sleep;

use super::node::Node;

pub fn is_custom(node: Tensor) -> bool {
    matches!(node.op(), ggml_op::MAP_CUSTOM1 | ggml_op::MAP_CUSTOM2 | ggml_op::MAP_CUSTOM3 | ggml_op::CUSTOM)
}

/// Calls the node's function once for each of its tasks, of which there are no more than threads.
pub fn call(node: &Node) {
    let tensor = node.tensor;
    // SAFETY: any function pointer, and its absence, can be read as an address.
    let wanted = unsafe { tensor.custom_params::<*const c_void>() }.n_tasks;
    let tasks = usize::try_from(wanted).map_or(usize::MAX, |wanted| wanted.max(1)).min(node.workers.n_threads());
    // Nothing is known of the cost, so every task is worth a thread.
    node.workers.for_each(tasks, 1_000_000, |range, _| {
        let [a, b, c, ..] = tensor.src_slots().map(Tensor::ptr_or_null);
        macro_rules! call {
            ($kind:ty $(, $operand:ident)*) => {{
                // SAFETY: this is the function type of the node's operator.
                let params = unsafe { tensor.custom_params::<$kind>() };
                let function = params.fun.expect("a custom operator has a function").may_throw();
                for task in range {
                    // SAFETY: whoever built the node promised that the function takes these arguments.
                    let run = || unsafe {
                        function(tensor.as_ptr(), $($operand,)* task as c_int, tasks as c_int, params.userdata)
                    };
                    catch(run).unwrap_or_else(|exception| exception.raise());
                }
            }};
        }
        match tensor.op() {
            ggml_op::MAP_CUSTOM1 => call!(ggml_custom1_op_t, a),
            ggml_op::MAP_CUSTOM2 => call!(ggml_custom2_op_t, a, b),
            ggml_op::MAP_CUSTOM3 => call!(ggml_custom3_op_t, a, b, c),
            _ => call!(ggml_custom_op_t),
        }
    });
}

/// Keeps the backend busy for some microseconds. It spins, since a sleep overshoots by more than short waits last.
pub fn sleep(op: &Sleep<Tensor>) {
    let end = Instant::now() + Duration::from_micros(op.microseconds.try_into().unwrap_or(0));
    while Instant::now() < end {
        std::hint::spin_loop();
    }
}
