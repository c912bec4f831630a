//! Finding the mul_mats that read the same activations, with the norm before them and what follows each: a layer's Q,
//! K and V with RoPE and the writes to the KV cache, or a feed-forward block's gate and up.

use ggml_abi::{Tensor, ggml_backend_buffer_usage, ggml_op, ggml_type};
use ggml_backend::Buffer;
use ggml_ops::{Norm, Op, Rope, SetRows};

use super::epilogue::is_elementwise;
use super::fusion::{MAX_CHAIN_LEN, is_reshape_of, origin};
use super::mul_mat::Operands;
use super::{Lowering, require};
use crate::problem::{CacheWrite, Matrix, MulMats, RmsNorm};

const MAX_MATRICES: usize = 3;

/// Consecutive nodes that make a [`MulMats`].
#[derive(Clone, Default)]
pub struct Projections {
    pub nodes: Vec<Tensor>,
    norm: Option<Tensor>,
    /// The factors that the norm is multiplied by.
    norm_weight: Option<Tensor>,
    branches: Vec<Branch>,
}

/// A mul_mat, and the nodes that follow it in this order.
#[derive(Clone)]
struct Branch {
    mul_mat: Tensor,
    /// Another mul_mat, which the first node of the epilogue reads too.
    gate: Option<Tensor>,
    epilogue: Vec<Tensor>,
    rope: Option<Tensor>,
    set_rows: Option<Tensor>,
}

impl Branch {
    fn last(&self) -> Tensor {
        self.set_rows.or(self.rope).or(self.epilogue.last().copied()).unwrap_or(self.mul_mat)
    }

    fn is_bare(&self) -> bool {
        self.last() == self.mul_mat
    }
}

fn operands(mul_mat: Tensor) -> Option<Operands<Tensor>> {
    Operands::of(Op::decode(mul_mat).ok()?)
}

fn is_resident(weights: Tensor) -> bool {
    Buffer::of(weights).is_some_and(|buffer| buffer.usage().get() == Some(ggml_backend_buffer_usage::WEIGHTS))
}

impl Projections {
    /// Those that start with the first node, the longest first.
    pub fn find(nodes: &[Tensor]) -> Vec<Self> {
        let mut found = Vec::new();
        let mut growing = Self::default();
        for &node in nodes {
            if growing.absorb(node).is_none() {
                break;
            }
            growing.nodes.push(node);
            if !growing.branches.is_empty() {
                found.push(growing.clone());
            }
        }
        found.reverse();
        found
    }

    /// The nodes whose results are written to memory.
    pub fn stored(&self) -> impl Iterator<Item = Tensor> {
        self.branches.iter().map(Branch::last)
    }

    /// Whether a node is read only at the coordinates of a result, by the thread that then writes it.
    pub fn works_in_place(&self, reader: Tensor, result: Tensor) -> bool {
        self.branches.iter().any(|branch| branch.epilogue.last() == Some(&result) && branch.epilogue.contains(&reader))
    }

    fn absorb(&mut self, node: Tensor) -> Option<()> {
        let inner: Vec<_> = node.sources().filter(|&source| self.nodes.contains(&origin(source))).collect();
        match (Op::decode(node).ok()?, &self.nodes[..]) {
            (Op::RmsNorm(_), []) => self.norm = Some(node),
            (Op::Mul(op), &[norm]) if self.norm.is_some() => {
                require(op.a == norm && inner.len() == 1 && op.b.ne() == [norm.ne()[0], 1, 1, 1])?;
                self.norm_weight = Some(op.b);
            }
            (Op::MulMat(_) | Op::MulMatId(_), _) => self.absorb_mul_mat(node, &inner)?,
            (Op::Rope(op), _) => {
                let is_like_it = |other: Tensor| {
                    let sources = |rope: Tensor| rope.sources().skip(1);
                    other.op_params() == node.op_params()
                        && other.ne()[0] == node.ne()[0]
                        && sources(other).eq(sources(node))
                };
                require(self.branches.iter().filter_map(|branch| branch.rope).all(is_like_it))?;
                let branch = self.branch_before(op.a, &inner)?;
                let [head_dim, n_head, n_tokens, _] = node.ne();
                require(branch.rope.is_none() && branch.mul_mat.ne() == [head_dim * n_head, n_tokens, 1, 1])?;
                require(node.is_contiguous())?;
                branch.rope = Some(node);
            }
            (Op::SetRows(op), _) => {
                let branch = self.branch_before(op.rows, &inner)?;
                let is_float = matches!(node.ty(), ggml_type::F32 | ggml_type::F16 | ggml_type::BF16);
                require(is_float && op.rows.ne() == branch.mul_mat.ne() && op.rows.layout().is_matrix())?;
                branch.set_rows = Some(node);
            }
            _ if is_elementwise(node) => self.absorb_elementwise(node, &inner)?,
            _ => return None,
        }
        Some(())
    }

    fn absorb_mul_mat(&mut self, node: Tensor, inner: &[Tensor]) -> Option<()> {
        let new = operands(node)?;
        require(inner.iter().all(|&source| source == new.activations) && self.branches.len() < MAX_MATRICES)?;
        // A view of the KV cache has another shape for every graph, each of which would be tuned.
        require(new.weights.op() == ggml_op::NONE || is_resident(new.weights))?;
        if let Some(branch) = self.branches.first() {
            let first = operands(branch.mul_mat)?;
            require(new.activations == first.activations && new.ids == first.ids && new.src_prec == first.src_prec)?;
            require(new.weights.ne()[2] == first.weights.ne()[2])?;
        } else if let Some(&normalized) = self.nodes.last() {
            require(is_reshape_of(new.activations, normalized) && new.activations.ne()[0] == normalized.ne()[0])?;
        }
        self.branches.push(Branch { mul_mat: node, gate: None, epilogue: Vec::new(), rope: None, set_rows: None });
        Some(())
    }

    /// The branch that ends in what a node reads as `rows`, if the node reads nothing else that is computed here.
    fn branch_before(&mut self, rows: Tensor, inner: &[Tensor]) -> Option<&mut Branch> {
        require(inner == [rows])?;
        let branch = self.branches.iter_mut().find(|branch| is_reshape_of(rows, branch.last()))?;
        let takes_more = branch.gate.is_none() && branch.set_rows.is_none() && branch.mul_mat.op() == ggml_op::MUL_MAT;
        takes_more.then_some(branch)
    }

    fn absorb_elementwise(&mut self, node: Tensor, inner: &[Tensor]) -> Option<()> {
        let index_of = |&source: &Tensor| self.branches.iter().position(|branch| branch.last() == source);
        let mut read: Vec<usize> = inner.iter().map(index_of).collect::<Option<_>>()?;
        read.dedup();
        // ADD_ID reads its other sources at other coordinates.
        require(node.op() != ggml_op::ADD_ID || inner == [node.sources().next()?])?;
        require(inner.iter().all(|source| source.same_shape(node)))?;
        match read[..] {
            [index] => {
                let branch = &mut self.branches[index];
                require(branch.rope.is_none() && branch.set_rows.is_none() && branch.epilogue.len() < MAX_CHAIN_LEN)?;
                branch.epilogue.push(node);
            }
            [gate, up] => {
                let weights = |index: usize| Some(operands(self.branches[index].mul_mat)?.weights);
                require(self.branches[gate].is_bare() && self.branches[up].is_bare())?;
                require(weights(gate)?.same_layout(weights(up)?))?;
                self.branches[up].gate = Some(self.branches[gate].mul_mat);
                self.branches[up].epilogue.push(node);
                self.branches.remove(gate);
            }
            _ => return None,
        }
        Some(())
    }

    /// `None` unless the operands are as [`MulMats`] promises.
    pub fn problem(&self, lowering: &Lowering) -> Option<MulMats> {
        let first = operands(self.branches.first()?.mul_mat)?;
        let mut activations = lowering.view(first.activations)?;
        let mut norm = None;
        if let Some(node) = self.norm {
            let op = Norm::decode(node).ok()?;
            let weight = lowering.optional_view(self.norm_weight)?;
            require(op.a.is_contiguous() && weight.is_none_or(|it| it.ty == ggml_type::F32 && it.has_aligned_rows()))?;
            activations = lowering.view(op.a)?.reshaped(activations.ne);
            norm = Some(RmsNorm { eps: op.eps, weight });
        }
        require(activations.ty == ggml_type::F32 && activations.has_aligned_rows())?;
        require(!activations.is_empty() && activations.ne[0].is_multiple_of(32))?;
        let ids = lowering.optional_view(first.ids)?;
        require(ids.is_none_or(|ids| [1, ids.ne[0]].contains(&activations.ne[1])))?;
        let matrices = self.branches.iter().map(|branch| branch.matrix(lowering)).collect::<Option<_>>()?;
        Some(MulMats { activations, norm, ids, src_prec: first.src_prec, matrices })
    }
}

impl Branch {
    fn matrix(&self, lowering: &Lowering) -> Option<Matrix> {
        let weights_of = |mul_mat: Tensor| {
            let Operands { weights, ids, .. } = operands(mul_mat)?;
            let view = lowering.view(weights)?;
            require(if ids.is_some() { view.is_3d() } else { view.is_matrix() })?;
            (view.is_contiguous() && view.address.is_multiple_of(16)).then_some(view)
        };
        let mut output = lowering.epilogue(&self.epilogue, Some(self.mul_mat), self.gate)?;
        let mut rope = None;
        if let Some(node) = self.rope {
            output.view = lowering.view(node)?.reshaped(output.view.ne);
            rope = Some(lowering.rope_views(Rope::decode(node).ok()?)?);
        }
        let mut cache = None;
        if let Some(node) = self.set_rows {
            cache =
                Some(CacheWrite { table: lowering.view(node)?, rows: lowering.view(SetRows::decode(node).ok()?.ids)? });
        }
        let gate = match self.gate {
            Some(gate) => Some(weights_of(gate)?),
            None => None,
        };
        let mut mul_mats = self.gate.into_iter().chain([self.mul_mat]);
        let is_resident = mul_mats.all(|node| operands(node).is_some_and(|it| is_resident(it.weights)));
        Some(Matrix { weights: weights_of(self.mul_mat)?, gate, is_resident, output, rope, cache })
    }
}
