//! Every operator but the matrix products and attention.
//!
//! An operator is a function of a [`Node`], which runs one of the node's loops. Those read and write rows of any type
//! and stride as `f32`, so an operator is written once. A wrong operand, such as an index out of range,
//! fails the graph.

mod convolution;
mod copy;
mod custom;
mod elementwise;
pub mod glu;
pub mod math;
mod matrices;
mod node;
pub mod norm;
mod padding;
mod pooling;
mod positions;
mod recurrent;
mod reduce;
mod resample;
mod rope;
mod sparse;
mod streams;
mod training;
mod view;
mod window;

use ggml_abi::{Tensor, ggml_op, ggml_op_hint, ggml_type};
pub use node::Node;

use crate::machine::kernels;
use crate::matmul::Format;

pub type Operator = fn(&Node);

/// What computes a node, unless that is elsewhere or cannot be done.
pub fn find(node: Tensor) -> Option<Operator> {
    use ggml_op::*;
    let is_plain =
        |tensor: Tensor| matches!(tensor.ty(), ggml_type::F32 | ggml_type::I32) && tensor.is_contiguous_rows();
    let plain = || is_plain(node) && node.sources().all(is_plain);
    let has_kernel =
        || node.src(0).is_some_and(|kernel| kernel.is_contiguous() && Format::new(kernel.ty(), kernels()).is_some());
    Some(match node.op() {
        ADD | SUB | MUL | DIV | SQR | SQRT | LOG | SIN | COS | SCALE | CLAMP | LEAKY_RELU | FILL | SILU_BACK
        | SIGMOID_BACK => elementwise::arithmetic,
        UNARY if node.unary_op().is_some() => elementwise::unary,
        GLU if node.glu_op().is_some() => glu::compute,
        ADD_ID => elementwise::add_by_id,

        NORM => norm::layer,
        RMS_NORM => norm::rms,
        L2_NORM => norm::l2,
        GROUP_NORM => norm::group,
        SOFT_MAX => norm::soft_max,

        SUM => reduce::sum,
        SUM_ROWS => reduce::sum_rows,
        MEAN => reduce::mean,
        CUMSUM => reduce::cumulative_sum,
        COUNT_EQUAL => reduce::count_equal,
        ARGMAX => reduce::argmax,
        ARGSORT => reduce::argsort,
        TOP_K => reduce::top_k,

        DUP | CPY | CONT => copy::duplicate,
        CONCAT => copy::concatenate,
        SET => copy::set,
        ACC => copy::accumulate,
        REPEAT => copy::repeat,
        GET_ROWS => copy::get_rows,
        SET_ROWS => copy::set_rows,
        WIN_PART => copy::partition_windows,
        WIN_UNPART => copy::join_windows,
        PAD => padding::pad,
        PAD_REFLECT_1D => padding::pad_by_reflection,
        ROLL => padding::roll,

        ROPE | ROPE_BACK => rope::compute,
        ARANGE => positions::range,
        TIMESTEP_EMBEDDING => positions::embed_timesteps,
        GET_REL_POS => positions::get_relative,
        ADD_REL_POS => positions::add_relative,

        MUL_MAT if is_hadamard(node) => matrices::hadamard,
        OUT_PROD => matrices::outer_product,
        TRI => matrices::triangle,
        DIAG => matrices::diagonal,
        SOLVE_TRI => matrices::solve_triangular,

        IM2COL | IM2COL_3D => convolution::to_columns,
        IM2COL_BACK => convolution::to_columns_back,
        COL2IM_1D => convolution::from_columns,
        CONV_2D | CONV_3D if has_kernel() => convolution::dense,
        CONV_TRANSPOSE_1D | CONV_TRANSPOSE_2D => convolution::transposed,
        CONV_2D_DW => convolution::depthwise,
        SSM_CONV if plain() => convolution::short,
        POOL_1D => pooling::along_rows,
        POOL_2D => pooling::over_planes,
        POOL_2D_BACK => pooling::over_planes_back,
        UPSCALE => resample::compute,

        SSM_SCAN if plain() => recurrent::state_space,
        RWKV_WKV6 if plain() => recurrent::rwkv6,
        RWKV_WKV7 if plain() => recurrent::rwkv7,
        GATED_LINEAR_ATTN if plain() => recurrent::gated_linear_attention,
        GATED_DELTA_NET if plain() => recurrent::gated_delta_net,
        DSV4_HC_COMB => streams::mixing_matrix,
        DSV4_HC_PRE => streams::read,
        DSV4_HC_POST => streams::write,
        LIGHTNING_INDEXER if node.src(0).is_some_and(is_plain) => sparse::index_cells,
        TOP_K_MASK => sparse::mask_all_but_picked,

        CROSS_ENTROPY_LOSS => training::cross_entropy,
        CROSS_ENTROPY_LOSS_BACK => training::cross_entropy_back,
        SOFT_MAX_BACK if node.param::<f32>(1) == 0.0 => training::soft_max_back,
        RMS_NORM_BACK => training::rms_norm_back,
        REPEAT_BACK => training::repeat_back,
        GET_ROWS_BACK => training::get_rows_back,
        OPT_STEP_ADAMW if plain() => training::adamw_step,
        OPT_STEP_SGD => training::sgd_step,

        MAP_CUSTOM1 | MAP_CUSTOM2 | MAP_CUSTOM3 | CUSTOM => custom::call,
        SLEEP => custom::sleep,
        _ => return None,
    })
}

fn is_hadamard(product: Tensor) -> bool {
    let len = product.ne()[0];
    product.enum_param(1) == Some(ggml_op_hint::SRC0_IS_HADAMARD)
        && len.is_power_of_two()
        && product.src(1).is_some_and(|tokens| tokens.ne()[0] == len)
}
