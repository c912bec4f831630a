//! Whether a node is one that ggml could have built. Devices take that for granted, and index memory by it.
//!
//! The node is built again from its own sources and parameters, so the rules are the builders'. Those that builders
//! leave to the caller are added here.

use std::io;

use ::ggml_backend::{Owned, abort, require};
use ggml_abi::ggml_op::*;
use ggml_abi::ggml_type::*;
use ggml_abi::*;
use ggml_core::build::Target::New;
use ggml_core::build::{Attention, Region, Rope, Window, amend};
use ggml_core::{Context, TENSOR_OVERHEAD, alloc};

use crate::protocol::invalid;

/// Devices keep lists of a product's rows and matrices.
const MAX_PRODUCT_ROWS: usize = 1 << 26;
const MAX_MATRICES: usize = 1 << 20;
const MAX_SLEEP_MICROSECONDS: i32 = 10_000_000;

pub struct Inspector(Owned<Context>);

impl Inspector {
    pub fn new() -> io::Result<Self> {
        Context::new(4 * TENSOR_OVERHEAD, true).map(Self).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
    }

    pub fn check(&mut self, node: Tensor) -> io::Result<()> {
        // SAFETY: no tensor leaves this function.
        unsafe { self.0.reset() };
        let checked = abort::recover(|| {
            let built = rebuild(*self.0, node);
            let has_strides_of =
                |other: Tensor| (0..4).all(|dim| node.ne()[dim] == 1 || node.nb()[dim] == other.nb()[dim]);
            let is_in_place = node.src(0).is_some_and(|first| first.data() == node.data() && first.same_layout(node));
            require!(node.ty() == built.ty() && node.same_shape(built), "it should be {built:?}");
            require!(has_strides_of(built) || is_in_place, "its strides should be {:?}", built.nb());
        });
        checked.map_err(|cause| invalid(format!("{node:?} is no result of {:?}: {cause}", node.op_name())))
    }
}

fn sources<const N: usize>(node: Tensor) -> [Tensor; N] {
    std::array::from_fn(|index| node.src(index).unwrap_or_else(|| abort!("it lacks a source")))
}

fn known<E>(value: Option<E>) -> E {
    value.unwrap_or_else(|| abort!("a parameter has no meaning"))
}

fn count(node: Tensor, index: usize) -> usize {
    known(node.param::<i32>(index).try_into().ok())
}

fn window<const N: usize>(node: Tensor) -> Window<N> {
    let window = Window::new(node.params(0), node.params(N), node.params(2 * N));
    require!([window.stride, window.padding, window.dilation].as_flattened().iter().all(|&value| value >= 0));
    window
}

fn rebuild(context: Context, node: Tensor) -> Tensor {
    let (op, ne) = (node.op(), node.ne());
    let [a] = match op {
        // These would call an address of the client's choice.
        MAP_CUSTOM1 | MAP_CUSTOM2 | MAP_CUSTOM3 | CUSTOM => abort!("it has a custom operator"),
        ARANGE => return context.arange(node.param(0), node.param(1), node.param(2)),
        _ => sources(node),
    };
    match op {
        SQR | SQRT | LOG | SIN | COS | DUP | CLAMP | LEAKY_RELU | NORM | RMS_NORM | L2_NORM => context.map(op, a, New),
        SCALE => context.scale(a, 1.0, 0.0, New),
        FILL => context.fill(a, 0.0, New),
        UNARY => context.unary(known(node.unary_op()), a, New),
        GLU => context.glu(known(node.glu_op()), a, node.src(1)),
        GROUP_NORM => {
            require!(count(node, 0) > 0);
            context.map(op, a, New)
        }
        SOFT_MAX => {
            let built = context.soft_max(a, node.src(1), 1.0, node.param(1), New);
            amend::set_soft_max_sinks(built, node.src(2));
            built
        }
        SUM => context.sum(a),
        SUM_ROWS => context.sum_rows(a),
        MEAN => context.mean(a),
        CUMSUM => context.cumulative_sum(a),
        ARGMAX => context.argmax(a),
        ARGSORT => context.argsort(a, known(node.enum_param(0))),
        TOP_K => context.top_k(a, ne[0]),

        CONT => context.contiguous(a, ne),
        REPEAT => {
            require!(a.can_repeat(node));
            context.repeat(a, ne)
        }
        REPEAT_BACK => context.repeat_back(a, node),
        PAD => context.pad(a, [0, 2, 4, 6].map(|first| node.params(first)), node.param(8)),
        PAD_REFLECT_1D => context.pad_reflected(a, count(node, 0), count(node, 1)),
        ROLL => context.roll(a, node.params(0)),
        DIAG => context.diagonal(a),
        TRI => context.triangle(a, known(node.enum_param(0))),
        SLEEP => {
            require!(node.param::<i32>(0) <= MAX_SLEEP_MICROSECONDS);
            context.sleep(a, node.param(0))
        }

        COL2IM_1D => context.col2im_1d(a, node.param(0), count(node, 1), count(node, 2)),
        POOL_1D | POOL_2D => pooled(context, node, a, ne),
        UPSCALE => {
            require!(!a.is_empty());
            context.interpolate(a, ne, node.param(0))
        }
        TIMESTEP_EMBEDDING => context.timestep_embedding(a, count(node, 0), node.param(1)),
        GET_REL_POS => context.relative_positions(a, ne[2], ne[1]),
        WIN_PART => {
            let built = context.split_windows(a, count(node, 2));
            require!(built.params::<i32, 2>(0) == node.params(0));
            built
        }
        WIN_UNPART => {
            let built = context.join_windows(a, ne[1], ne[2], count(node, 0));
            require!(context.split_windows(built, count(node, 0)).same_shape(a));
            built
        }
        _ => rebuild_from_several(context, node, sources(node)),
    }
}

fn rebuild_from_several(context: Context, node: Tensor, [a, b]: [Tensor; 2]) -> Tensor {
    let (op, third) = (node.op(), || sources::<3>(node)[2]);
    match op {
        ADD if node.ty() != a.ty() => context.add_as(a, b, node.ty()),
        ADD | SUB | MUL | DIV => context.arithmetic(op, a, b, New),
        ADD_ID => context.add_by_id(a, b, third()),
        COUNT_EQUAL => context.count_equal(a, b),
        CPY => context.copy(a, b),
        CONCAT => context.concat(a, b, count(node, 0)),
        ACC | SET => {
            let region = Region { strides: [0, 1, 2].map(|index| count(node, index)), offset: count(node, 3) };
            let place = context.alias(
                context.tensor_like(a),
                b.ne(),
                [a.ty().block_bytes(), region.strides[0], region.strides[1], region.strides[2]],
                region.offset,
            );
            require!(a.ty() == b.ty() && is_aligned(place) && a.is_contiguous());
            context.overwrite(a, b, region, New)
        }
        GET_ROWS => context.get_rows(a, b),
        SET_ROWS => context.set_rows(third(), a, b),
        TOP_K_MASK => context.top_k_mask(a, b, node.src(2), node.src(3), node.src(4)),

        MUL_MAT | MUL_MAT_ID => {
            require!(node.n_rows() <= MAX_PRODUCT_ROWS && a.ne()[2] * a.ne()[3] <= MAX_MATRICES);
            if op == MUL_MAT { context.mul_mat(a, b) } else { context.mul_mat_by_id(a, b, third()) }
        }
        OUT_PROD => context.outer_product(a, b),
        SOLVE_TRI => context.solve_lower(a, b),
        ROPE | ROPE_BACK => {
            let rope = Rope::plain(node.param(1), node.param(2));
            let n_turned = count(node, 1) * if rope.mode == GGML_ROPE_TYPE_VISION { 2 } else { 1 };
            require!(n_turned.is_multiple_of(2) && count(node, 15) + n_turned <= a.ne()[0]);
            context.rope(a, b, node.src(2), rope, New)
        }
        FLASH_ATTN_EXT => attention(context, node),
        LIGHTNING_INDEXER => context.lightning_indexer(a, b, third(), sources::<4>(node)[3]),
        DSV4_HC_COMB => context.stream_mixer(a, b, third(), 0.0, node.param(1)),
        DSV4_HC_PRE => context.read_streams(a, b, node.param::<bool>(1).then_some(1.0)),
        DSV4_HC_POST => context.write_streams(a, b, third(), node.src(3)),
        SSM_CONV => context.ssm_conv(a, b),
        SSM_SCAN | RWKV_WKV6 | RWKV_WKV7 | GATED_LINEAR_ATTN | GATED_DELTA_NET => recurrence(context, node),

        IM2COL => context.im2col(a, b, window(node), node.param(6), node.ty()),
        IM2COL_3D => context.im2col_3d(a, b, count(node, 9), window(node), node.ty()),
        CONV_2D => context.direct_conv_2d(a, b, window(node)),
        CONV_3D => context.direct_conv_3d(a, b, window(node), node.params(9)),
        CONV_2D_DW => context.direct_depthwise_conv_2d(a, b, window(node)),
        CONV_TRANSPOSE_1D | CONV_TRANSPOSE_2D if count(node, 0) == 0 => abort!("its stride is 0"),
        CONV_TRANSPOSE_1D => context.transposed_conv_1d(a, b, window(node)),
        CONV_TRANSPOSE_2D => context.transposed_conv_2d(a, b, node.param(0)),
        ADD_REL_POS => context.add_relative_positions(a, b, third(), New),

        SILU_BACK | SIGMOID_BACK | RMS_NORM_BACK | SOFT_MAX_BACK => {
            require!(a.same_shape(b));
            context.activation_back(op, a, b)
        }
        GET_ROWS_BACK => {
            require!(a.ne()[1] == b.ne()[0]);
            context.get_rows_back(a, b, node)
        }
        IM2COL_BACK => {
            require!(context.im2col(b, node, window(node), node.param(6), F32).same_shape(a));
            context.tensor(F32, node.ne())
        }
        POOL_2D_BACK => {
            pooled(context, node, b, a.ne());
            context.tensor(F32, b.ne())
        }
        CROSS_ENTROPY_LOSS => context.cross_entropy(a, b),
        CROSS_ENTROPY_LOSS_BACK => context.cross_entropy_back(a, b, third()),
        OPT_STEP_SGD => context.sgd_step(a, b, third()),
        OPT_STEP_ADAMW => {
            let [.., first, second, settings] = sources::<5>(node);
            context.adamw_step(a, b, [first, second], settings)
        }
        _ => abort!("no device has that operator"),
    }
}

/// A node keeps only the whole part of its padding, so there may be more windows than that accounts for.
fn pooled(context: Context, node: Tensor, input: Tensor, ne: [usize; 4]) -> Tensor {
    let n_dims = if node.op() == POOL_1D { 1 } else { 2 };
    known(node.enum_param::<ggml_op_pool>(0));
    for (dim, n_windows) in ne.into_iter().enumerate().take(n_dims) {
        let [size, stride, padding] = [0, 1, 2].map(|part| count(node, 1 + part * n_dims + dim));
        require!(size > 0 && stride > 0 && n_windows.saturating_sub(1) * stride <= input.ne()[dim] + 2 * padding + 2);
    }
    require!(ne[n_dims..] == input.ne()[n_dims..]);
    context.tensor(F32, ne)
}

fn attention(context: Context, node: Tensor) -> Tensor {
    let ([q, k, v], mask, kv_rows) = (sources(node), node.src(3), node.src(5));
    require!(v.ne()[1] == k.ne()[1] && q.ne()[2].is_multiple_of(v.ne()[2]));
    require!(mask.is_none_or(|mask| mask.ne()[1] >= q.ne()[1] && (kv_rows.is_some() || mask.ne()[0] >= k.ne()[1])));
    let options = Attention { mask, kv_rows, scale: 1.0, max_bias: node.param(1), logit_softcap: 0.0 };
    let built = context.attention(q, k, v, options);
    amend::set_attention_sinks(built, node.src(4));
    amend::set_max_visible_cells(built, node.param(4));
    built
}

fn recurrence(context: Context, node: Tensor) -> Tensor {
    let ([first], state) = (sources(node), known(node.sources().last()));
    let has_whole_sequences = state.ne()[1] > 0 && first.ne()[2].is_multiple_of(state.ne()[1]);
    match node.op() {
        SSM_SCAN => {
            let operands @ [_, x, _, _, b, _, _] = sources(node);
            require!(x.ne()[1].is_multiple_of(b.ne()[1]));
            context.ssm_scan(operands, count(node, 0))
        }
        GATED_DELTA_NET => {
            let operands @ [q, k, v, gate, beta, _] = sources(node);
            require!(
                [q, k].into_iter().all(|it| it.can_repeat(v) && [0, 2].iter().all(|&dim| it.ne()[dim] == v.ne()[dim]))
            );
            require!(gate.ne()[1..] == v.ne()[1..] && beta.ne()[1..] == v.ne()[1..]);
            context.gated_delta_net(operands, count(node, 0))
        }
        _ if !has_whole_sequences => abort!("its sequences differ in length"),
        RWKV_WKV6 => {
            let operands @ [_, _, _, bonus, _, _] = sources(node);
            require!(bonus.n_elements() == first.ne()[0] * first.ne()[1]);
            context.rwkv6(operands)
        }
        RWKV_WKV7 => context.rwkv7(sources(node)),
        _ => context.gated_linear_attention(sources(node), 1.0),
    }
}

/// Whether the allocator or a builder can put an operator's result where an operand is.
pub fn may_share_memory(op: ggml_op) -> bool {
    alloc::can_compute_in_place(op)
        || matches!(op, DUP | SIN | COS | LEAKY_RELU | NORM | L2_NORM | GROUP_NORM | ADD_REL_POS | SLEEP)
        || matches!(op, CPY | ACC | SET | SET_ROWS | OPT_STEP_SGD | OPT_STEP_ADAMW)
}

/// Whether a tensor's rows are whole blocks, and each of those lies where its type may.
pub fn is_aligned(tensor: Tensor) -> bool {
    let (ty, ne, nb) = (tensor.ty(), tensor.ne(), tensor.nb());
    let start = tensor.view_src().map_or(0, |_| tensor.view_offs()) | tensor.data().addr();
    ne[0].is_multiple_of(ty.block_len())
        && (0..4).all(|dim| ne[dim] == 1 || nb[dim].is_multiple_of(ty.block_bytes()))
        && if ty.is_quantized() { nb[0] == ty.block_bytes() } else { start.is_multiple_of(ty.block_bytes()) }
}
