//! DeepSeek 4's hyper-connections.

use ggml_abi::{Tensor, ggml_type};
use ggml_ops::{Dsv4HcComb, Dsv4HcPost, Dsv4HcPre};

use super::{Lowering, Output};
use crate::{Call, View};

impl Lowering<'_> {
    pub(super) fn dsv4_hc_pre(&mut self, op: Dsv4HcPre<Tensor>, output: &Output) -> Option<()> {
        let call = Call::new("dsv4_hc.c")
            .flag("DSV4_HC_PRE")
            .reads("RESIDUAL", self.view(op.residual)?)
            .reads("WEIGHTS", self.view(op.weights)?)
            .constant("IS_GATED", op.gated.into())
            .float("scale", op.scale);
        self.each_element(call, output)
    }

    pub(super) fn dsv4_hc_post(&mut self, op: Dsv4HcPost<Tensor>, output: &Output) -> Option<()> {
        let call = Call::new("dsv4_hc.c")
            .flag("DSV4_HC_POST")
            .reads("LAYER_OUTPUT", self.view(op.output)?)
            .reads("RESIDUAL", self.view(op.residual)?)
            .reads("WEIGHTS", self.view(op.weights)?)
            .may_read("COMB", self.optional_view(op.comb)?, ggml_type::F32);
        self.each_element(call, output)
    }

    pub(super) fn dsv4_hc_comb(&mut self, op: Dsv4HcComb<Tensor>, result: View) -> Option<()> {
        let call = Call::new("dsv4_hc.c")
            .reads("MIXES", self.view(op.mixes)?)
            .reads("SCALES", self.view(op.scale)?)
            .reads("BASE", self.view(op.base)?)
            .writes("RESULT", result)
            .float("eps", op.eps)
            .uint("n_iter", op.n_iter)
            .items(result.ne[2])
            .only_if(result.ne[..2] == [4, 4]);
        self.push(call)
    }
}
