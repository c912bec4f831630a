//! Matrix multiplication, and triangular matrices.

use ggml_abi::{CEnum, GGML_MAX_SRC, Tensor, ggml_op, ggml_op_hint, ggml_prec, ggml_tri_type};
use ggml_backend::require;
use ggml_ops::{Diag, FlashAttnExt, MulMat, MulMatId, Op, OutProd, SolveTri, Tri};

use super::decode;
use crate::Context;

impl Context {
    pub fn mul_mat(self, weights: Tensor, activations: Tensor) -> Tensor {
        self.node(Op::MulMat(MulMat::new(weights, activations)))
    }

    pub fn mul_mat_id(self, experts: Tensor, activations: Tensor, ids: Tensor) -> Tensor {
        self.node(Op::MulMatId(MulMatId::new(experts, activations, ids)))
    }

    pub fn out_prod(self, a: Tensor, b: Tensor) -> Tensor {
        self.node(Op::OutProd(OutProd { a, b }))
    }

    pub fn diag(self, a: Tensor) -> Tensor {
        self.node(Op::Diag(Diag { a }))
    }

    pub fn tri(self, a: Tensor, kept: ggml_tri_type) -> Tensor {
        self.node(Op::Tri(Tri { a, kept }))
    }

    pub fn solve_tri(self, a: Tensor, b: Tensor) -> Tensor {
        self.node(Op::SolveTri(SolveTri { a, b }))
    }
}

pub fn set_hint(node: Tensor, hint: CEnum<ggml_op_hint>) {
    MulMat { hint, ..decode(node, &[ggml_op::MUL_MAT], MulMat::decode) }.encode(node);
}

type Prec = CEnum<ggml_prec>;

fn acc_prec_field(op: &mut Op<Tensor>) -> Option<&mut Prec> {
    match op {
        Op::MulMat(MulMat { acc_prec, .. })
        | Op::MulMatId(MulMatId { acc_prec, .. })
        | Op::FlashAttnExt(FlashAttnExt { acc_prec, .. }) => Some(acc_prec),
        _ => None,
    }
}

/// Of all sources, only the activations of a `mul_mat` have a precision.
fn src_prec_field(op: &mut Op<Tensor>, source: usize) -> Option<&mut Prec> {
    require!(source < GGML_MAX_SRC, "a node has no source {source}");
    match op {
        Op::MulMat(MulMat { src_prec, .. }) | Op::MulMatId(MulMatId { src_prec, .. }) if source == 1 => Some(src_prec),
        _ => None,
    }
}

fn prec(node: Tensor, field: impl FnOnce(&mut Op<Tensor>) -> Option<&mut Prec>) -> Prec {
    let prec = Op::decode(node).ok().and_then(|mut op| field(&mut op).copied());
    prec.unwrap_or(ggml_prec::UNDEFINED.into())
}

fn set_prec(node: Tensor, prec: Prec, field: impl FnOnce(&mut Op<Tensor>) -> Option<&mut Prec>) -> bool {
    let Ok(mut op) = Op::decode(node) else { return false };
    let Some(field) = field(&mut op) else { return false };
    *field = prec;
    op.encode(node);
    true
}

pub fn acc_prec(node: Tensor) -> Prec {
    prec(node, acc_prec_field)
}

/// False if the operator has no such option.
pub fn set_acc_prec(node: Tensor, prec: Prec) -> bool {
    set_prec(node, prec, acc_prec_field)
}

pub fn src_prec(node: Tensor, source: usize) -> Prec {
    prec(node, |op| src_prec_field(op, source))
}

/// False if the operator has no such option.
pub fn set_src_prec(node: Tensor, source: usize, prec: Prec) -> bool {
    set_prec(node, prec, |op| src_prec_field(op, source))
}
