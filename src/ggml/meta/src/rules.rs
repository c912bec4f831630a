//! How each operator's result can be sharded, and what that demands of its sources.

use ggml_abi::{Tensor, ggml_type};
use ggml_ops::{Cont, Cpy, GatedDeltaNet, Map, Op};

use crate::sharding::{Ownership, Runs, Sharding, Shards, Strided};

/// What a device needs of a source to compute its shard of the result.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Whole,
    /// The matching shard of this axis, which the result may repeat.
    Tiled(usize),
    /// The matching shard of this axis, each of whose positions serves several neighbours in the result, as a KV head
    /// does under GQA.
    Grouped(usize),
    /// The matching shards of both halves of each row, which hold a `GLU`'s gate and up.
    GateAndUp,
}

use Need::*;

/// The need for one of a node's sources if the result is sharded along `axis`. `None` if it cannot be.
pub fn need(node: Tensor, op: &Op<Tensor>, axis: usize, source: Tensor) -> Option<Need> {
    // One tensor may be several of the sources, and then it must have the same need as each.
    macro_rules! by_source {
        ($($($tensor:expr),+ => $need:expr;)+) => {
            common_need(source, &[$($((Option::from($tensor), $need)),+),+])?
        };
    }
    Some(match (op, axis) {
        (Op::Glu(glu), 0) if glu.up.is_none() => GateAndUp,
        (Op::Add(_) | Op::Sub(_) | Op::Mul(_) | Op::Div(_) | Op::Repeat(_), _) => Tiled(axis),
        (Op::Sqr(_) | Op::Sqrt(_) | Op::Log(_) | Op::Sin(_) | Op::Cos(_), _) => Tiled(axis),
        (Op::Scale(_) | Op::Clamp(_) | Op::Fill(_) | Op::Unary(_) | Op::LeakyRelu(_), _) => Tiled(axis),
        (Op::Glu(_) | Op::SiluBack(_) | Op::SigmoidBack(_), _) => Tiled(axis),
        (Op::Dup(_) | Op::Cont(_) | Op::Cpy(_), _) if copied_source(op)?.same_shape(node) => Tiled(axis),
        (Op::Norm(_) | Op::RmsNorm(_) | Op::L2Norm(_) | Op::SumRows(_) | Op::Mean(_), 1..) => Tiled(axis),
        (Op::Cumsum(_) | Op::Argsort(_) | Op::TopK(_), 1..) => Tiled(axis),
        (Op::Concat(concat), _) if axis != concat.dim => Tiled(axis),
        (Op::Pad(pad), _) if pad.before(axis) == 0 && pad.after(axis) == 0 => Tiled(axis),

        (Op::AddId(op), 0) => by_source!(op.a, op.table => Tiled(0); op.ids => Whole;),
        (Op::GetRows(op), 0) => by_source!(op.table => Tiled(0); op.ids => Whole;),
        (Op::SetRows(op), 0) => by_source!(op.rows, op.table => Tiled(0); op.ids => Whole;),

        (Op::MulMat(op), 0) => by_source!(op.weights => Tiled(1); op.activations => Whole;),
        (Op::MulMat(op), 1) => by_source!(op.weights => Whole; op.activations => Tiled(1);),
        (Op::MulMat(_), 2..) => Grouped(axis),
        (Op::MulMatId(op), 0) => by_source!(op.experts => Tiled(1); op.activations, op.ids => Whole;),
        (Op::Rope(op), 1) => by_source!(op.a => Tiled(1); op.positions, op.freq_factors => Whole;),
        (Op::SsmConv(_), 0) => Tiled(1),

        // ALiBi's slopes depend on the number of each head among all.
        (Op::SoftMax(op), _) if op.max_bias > 0.0 => return None,
        (Op::FlashAttnExt(op), _) if op.max_bias > 0.0 => return None,
        (Op::SoftMax(op), 2) => by_source!(op.scores, op.mask => Tiled(2); op.sinks => Tiled(0);),
        (Op::FlashAttnExt(op), 1) => by_source! {
            op.q, op.mask => Tiled(2);
            op.k, op.v => Grouped(2);
            op.sinks => Tiled(0);
            op.kv_rows => Whole;
        },
        _ => return None,
    })
}

fn common_need(source: Tensor, table: &[(Option<Tensor>, Need)]) -> Option<Need> {
    let mut needs = table.iter().filter(|&&(tensor, _)| tensor == Some(source)).map(|&(_, need)| need);
    let first = needs.next()?;
    needs.all(|need| need == first).then_some(first)
}

/// What a `DUP`, `CONT` or `CPY` reads.
pub fn copied_source(op: &Op<Tensor>) -> Option<Tensor> {
    match *op {
        Op::Dup(Map { a: src }) | Op::Cont(Cont { a: src, .. }) | Op::Cpy(Cpy { src, .. }) => Some(src),
        _ => None,
    }
}

impl Need {
    pub fn axis(self) -> Option<usize> {
        match self {
            Whole => None,
            Tiled(axis) | Grouped(axis) => Some(axis),
            GateAndUp => Some(0),
        }
    }

    /// The runs of a result of length `len` that a source sharded like this serves.
    pub fn serves(self, source: &Shards, len: usize) -> Option<Runs> {
        if self.axis() != Some(source.axis) || source.irregular.is_some() {
            return None;
        }
        match self {
            Grouped(_) => source.runs.scaled(len),
            GateAndUp => Some(source.runs.head(len)).filter(|half| half.tiled(2 * len).as_ref() == Some(&source.runs)),
            _ => source.runs.tiled(len),
        }
    }
}

/// The sharding of a copy that keeps the order of the elements, but not the shape.
pub fn reshaped(source: &Shards, from: [usize; 4], to: [usize; 4], n_devices: usize) -> Option<Sharding> {
    if source.irregular.is_some() {
        return None;
    }
    let period = from[..=source.axis].iter().product();
    let elements = Ownership::new(&source.runs.scaled(period)?, n_devices);
    elements
        .view(Strided { element: 1, ne: to, nb: ggml_type::I8.strides(to), offset: 0 })
        .map(|(sharding, _)| sharding)
}

/// The sharding of a `GATED_DELTA_NET` node, if its sources are sharded by heads. Its rows hold the outputs of all
/// heads, but the states that follow them lie head after head.
pub fn gated_delta_net<'a>(
    node: Tensor,
    op: &GatedDeltaNet<Tensor>,
    shards_of: impl Fn(Tensor) -> Option<&'a Shards>,
) -> Option<Sharding> {
    let [head_dim, n_head, n_tokens, n_seqs] = op.v.ne();
    let heads_of = |source: Tensor, axis: usize| Tiled(axis).serves(shards_of(source)?, n_head);
    let heads = heads_of(op.v, 1)?;
    let agrees = |source: Tensor, axis: usize| heads_of(source, axis).as_ref() == Some(&heads);
    if !([op.q, op.k, op.gate, op.beta].into_iter().all(|source| agrees(source, 1)) && agrees(op.state, 2)) {
        return None;
    }
    let row_bytes = node.row_bytes();
    let n_outputs = n_tokens * n_seqs;
    let outputs = heads.scaled(row_bytes)?.tiled(row_bytes * n_outputs)?;
    let states = heads.scaled(row_bytes * head_dim)?.tiled(row_bytes * (node.ne()[1] - n_outputs))?;
    let irregular = Some(outputs.iter().chain(states.iter()).collect());
    Some(Sharding::Sharded(Shards { axis: 0, runs: heads.scaled(head_dim * n_head)?, irregular }.into()))
}

/// Whether the node can work on each term of a partial sum by itself. For `ADD_ID`, only one term gets the bias.
pub fn is_linear(node: Tensor, op: &Op<Tensor>, is_mirrored: impl Fn(Tensor) -> bool) -> bool {
    match op {
        Op::Mul(op) => node.ty() == ggml_type::F32 && is_mirrored(op.b),
        Op::Scale(op) => node.ty() == ggml_type::F32 && op.bias == 0.0,
        Op::AddId(op) => is_mirrored(op.table) && is_mirrored(op.ids),
        _ => false,
    }
}
