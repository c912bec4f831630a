//! Every operator but `mul_mat` and flash attention.
//!
//! An operator is a function of a [`Node`] and of its struct from `ggml-ops`, and runs one of the node's loops. Those
//! read and write rows of any type and stride as `f32`, so an operator is written once. A wrong operand, such as an
//! index out of range, fails the graph.

mod conv_axis;
mod convolution;
mod copy;
pub mod custom;
mod elementwise;
pub mod glu;
mod hyper_connections;
mod lightning_indexer;
pub mod math;
mod matrices;
mod node;
pub mod norm;
mod padding;
mod pooling;
mod positions;
mod recurrent;
mod reductions;
mod rope;
mod ssm_conv;
mod training;
mod upscale;

use ggml_abi::{Tensor, ggml_op_hint, ggml_type};
use ggml_ops::{Conv2d, Conv3d, MulMat, Op};
pub use node::Node;
pub use recurrent::InPlaceScan;

use crate::isa::kernels;
use crate::mul_mat::Format;

/// Whether [`compute`] takes a node, which has this operator.
pub fn supports(node: Tensor, op: &Op<Tensor>) -> bool {
    let has_32_bit_rows =
        |tensor: Tensor| matches!(tensor.ty(), ggml_type::F32 | ggml_type::I32) && tensor.is_contiguous_rows();
    match op {
        Op::MulMat(op) => is_hadamard(node, op),
        Op::MulMatId(_) | Op::FlashAttnExt(_) => false,
        Op::Conv2d(Conv2d { kernel, .. }) | Op::Conv3d(Conv3d { kernel, .. }) => {
            kernel.is_contiguous() && Format::new(kernel.ty(), kernels()).is_some()
        }
        Op::SsmConv(_)
        | Op::SsmScan(_)
        | Op::RwkvWkv6(_)
        | Op::RwkvWkv7(_)
        | Op::GatedLinearAttn(_)
        | Op::GatedDeltaNet(_)
        | Op::OptStepAdamw(_) => has_32_bit_rows(node) && node.sources().all(has_32_bit_rows),
        Op::LightningIndexer(op) => has_32_bit_rows(op.q),
        Op::SoftMaxBack(op) => op.max_bias == 0.0,
        _ => true,
    }
}

fn is_hadamard(node: Tensor, op: &MulMat<Tensor>) -> bool {
    let len = node.ne()[0];
    op.hint == ggml_op_hint::SRC0_IS_HADAMARD && len.is_power_of_two() && op.activations.ne()[0] == len
}

/// Computes a [supported](supports) node.
pub fn compute(node: &Node) {
    match &Op::decode(node.tensor).expect("a supported node decodes") {
        Op::Add(op) => elementwise::add(node, op),
        Op::Sub(op) => elementwise::sub(node, op),
        Op::Mul(op) => elementwise::mul(node, op),
        Op::Div(op) => elementwise::div(node, op),
        Op::Sqr(op) => elementwise::sqr(node, op),
        Op::Sqrt(op) => elementwise::sqrt(node, op),
        Op::Log(op) => elementwise::map_scalar(node, op.a, f32::ln),
        Op::Sin(op) => elementwise::map_scalar(node, op.a, f32::sin),
        Op::Cos(op) => elementwise::map_scalar(node, op.a, f32::cos),
        Op::Scale(op) => elementwise::scale(node, op),
        Op::Clamp(op) => elementwise::clamp(node, op),
        Op::LeakyRelu(op) => elementwise::leaky_relu(node, op),
        Op::Fill(op) => elementwise::fill(node, op),
        Op::SiluBack(op) => elementwise::silu_back(node, op),
        Op::SigmoidBack(op) => elementwise::sigmoid_back(node, op),
        Op::Unary(op) => elementwise::unary(node, op),
        Op::AddId(op) => elementwise::add_id(node, op),
        Op::Glu(op) => glu::glu(node, op),

        Op::Norm(op) => norm::norm(node, op),
        Op::RmsNorm(op) => norm::rms_norm(node, op),
        Op::L2Norm(op) => norm::l2_norm(node, op),
        Op::GroupNorm(op) => norm::group_norm(node, op),
        Op::SoftMax(op) => norm::soft_max(node, op),

        Op::Sum(op) => reductions::sum(node, op),
        Op::SumRows(op) => reductions::sum_rows(node, op),
        Op::Mean(op) => reductions::mean(node, op),
        Op::Cumsum(op) => reductions::cumsum(node, op),
        Op::CountEqual(op) => reductions::count_equal(node, op),
        Op::Argmax(op) => reductions::argmax(node, op),
        Op::Argsort(op) => reductions::argsort(node, op),
        Op::TopK(op) => reductions::top_k(node, op),

        Op::Dup(op) => copy::dup(node, op.a),
        Op::Cont(op) => copy::dup(node, op.a),
        Op::Cpy(op) => copy::dup(node, op.src),
        Op::Concat(op) => copy::concat(node, op),
        Op::Set(op) => copy::set(node, op),
        Op::Acc(op) => copy::acc(node, op),
        Op::Repeat(op) => copy::repeat(node, op),
        Op::GetRows(op) => copy::get_rows(node, op),
        Op::SetRows(op) => copy::set_rows(node, op),
        Op::WinPart(op) => copy::win_part(node, op),
        Op::WinUnpart(op) => copy::win_unpart(node, op),
        Op::Pad(op) => padding::pad(node, op),
        Op::PadReflect1d(op) => padding::pad_reflect_1d(node, op),
        Op::Roll(op) => padding::roll(node, op),

        Op::Rope(op) => rope::rope(node, op),
        Op::RopeBack(op) => rope::rope_back(node, op),
        Op::Arange(op) => positions::arange(node, op),
        Op::TimestepEmbedding(op) => positions::timestep_embedding(node, op),
        Op::GetRelPos(op) => positions::get_rel_pos(node, op),
        Op::AddRelPos(op) => positions::add_rel_pos(node, op),

        Op::MulMat(op) => matrices::hadamard(node, op),
        Op::OutProd(op) => matrices::out_prod(node, op),
        Op::Tri(op) => matrices::tri(node, op),
        Op::Diag(op) => matrices::diag(node, op),
        Op::SolveTri(op) => matrices::solve_tri(node, op),

        Op::Im2col(op) => convolution::im2col(node, op),
        Op::Im2col3d(op) => convolution::im2col_3d(node, op),
        Op::Im2colBack(op) => convolution::im2col_back(node, op),
        Op::Col2im1d(op) => convolution::col2im_1d(node, op),
        Op::Conv2d(op) => convolution::conv_2d(node, op),
        Op::Conv3d(op) => convolution::conv_3d(node, op),
        Op::ConvTranspose1d(op) => convolution::conv_transpose_1d(node, op),
        Op::ConvTranspose2d(op) => convolution::conv_transpose_2d(node, op),
        Op::Conv2dDw(op) => convolution::conv_2d_dw(node, op),
        Op::Pool1d(op) => pooling::pool_1d(node, op),
        Op::Pool2d(op) => pooling::pool_2d(node, op),
        Op::Pool2dBack(op) => pooling::pool_2d_back(node, op),
        Op::Upscale(op) => upscale::upscale(node, op),

        Op::SsmConv(op) => ssm_conv::ssm_conv(node, op),
        op @ (Op::SsmScan(_) | Op::RwkvWkv6(_) | Op::RwkvWkv7(_) | Op::GatedLinearAttn(_) | Op::GatedDeltaNet(_)) => {
            recurrent::compute(node, op)
        }
        Op::Dsv4HcComb(op) => hyper_connections::dsv4_hc_comb(node, op),
        Op::Dsv4HcPre(op) => hyper_connections::dsv4_hc_pre(node, op),
        Op::Dsv4HcPost(op) => hyper_connections::dsv4_hc_post(node, op),
        Op::LightningIndexer(op) => lightning_indexer::lightning_indexer(node, op),
        Op::TopKMask(op) => lightning_indexer::top_k_mask(node, op),

        Op::CrossEntropyLoss(op) => training::cross_entropy_loss(node, op),
        Op::CrossEntropyLossBack(op) => training::cross_entropy_loss_back(node, op),
        Op::SoftMaxBack(op) => training::soft_max_back(node, op),
        Op::RmsNormBack(op) => training::rms_norm_back(node, op),
        Op::RepeatBack(op) => training::repeat_back(node, op),
        Op::GetRowsBack(op) => training::get_rows_back(node, op),
        Op::OptStepAdamw(op) => training::opt_step_adamw(node, op),
        Op::OptStepSgd(op) => training::opt_step_sgd(node, op),

        Op::Sleep(op) => custom::sleep(op),
        Op::Reshape(_) | Op::View(_) | Op::Permute(_) | Op::Transpose(_) => {}
        Op::MulMatId(_) | Op::FlashAttnExt(_) => unreachable!("it has a step of its own"),
    }
}
