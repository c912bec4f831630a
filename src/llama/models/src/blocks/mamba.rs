//! The state-space (SSM) blocks of Mamba and Mamba-2.

use anyhow::Result;
use ggml_client::{Glu, Tensor, Unary};

use super::{Bias, Block, CausalConv, Linear, Norm, NormKind, RecurrentState, SsmHparams, by_group, in_group};
use crate::{GraphBuilder, Scope, Weight};

/// The part that both versions share: `ssm_scan`, with a skip connection.
pub struct SelectiveScan {
    state: RecurrentState,
    n_head: usize,
    d_state: usize,
    a_weight: Weight,
    d_weight: Weight,
}

impl SelectiveScan {
    /// The shapes are those of `A` and `D`.
    pub fn load(layer: &Scope<'_>, sizes: SsmHparams, [a_weight, d_weight]: [[usize; 2]; 2]) -> Result<Self> {
        Ok(Self {
            state: RecurrentState::load(layer, sizes.d_state * sizes.d_inner),
            n_head: d_weight[0] * d_weight[1],
            d_state: sizes.d_state,
            a_weight: layer.weight("ssm_a", a_weight)?,
            d_weight: layer.weight("ssm_d", d_weight)?,
        })
    }

    /// All operands have a row for each token, and so has the result.
    pub fn apply<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        dt: Tensor<'g>,
        b_and_c: [Tensor<'g>; 2],
    ) -> Tensor<'g> {
        let by_head = |weight| {
            let weight = builder.weight(weight);
            weight.reshape([weight.n_elements() / self.n_head, self.n_head])
        };
        let x = x.unflatten(0, x.dim(0) / self.n_head);
        let b_and_c = b_and_c.map(|map| map.unflatten(0, self.d_state));
        let y = by_group(builder, |group| {
            let table = self.state.table(builder, group);
            let b_and_c = b_and_c.map(|map| in_group(map, group, 2));
            let results = in_group(x, group, 2).ssm_scan(
                table,
                in_group(dt, group, 1),
                by_head(self.a_weight),
                b_and_c,
                RecurrentState::snapshots(builder, group),
            );
            self.state.keep(builder, group, results)
        });
        y + (x * by_head(self.d_weight)).flatten_rows()
    }
}

/// Mamba, in which each channel has its own `dt`.
pub struct Mamba {
    sizes: SsmHparams,
    input: Linear,
    convolution: CausalConv,
    x_proj: Linear,
    /// For `dt`, `B` and `C`.
    norms: [Option<Norm>; 3],
    dt: Linear,
    scan: SelectiveScan,
    output: Linear,
}

impl Mamba {
    /// With `normed`, the norms of `dt`, `B` and `C` have weights.
    pub fn load(layer: &Scope<'_>, norm: NormKind, normed: bool) -> Result<Self> {
        let sizes = SsmHparams::of(layer)?;
        let n_embd = layer.hparams.n_embd;
        let SsmHparams { d_conv, d_inner, d_state, n_head: dt_rank, .. } = sizes;
        let bare = layer.keys.or("ssm.dt_b_c_rms", false)?.then(|| norm.bare());
        let load_norm = |name, len| if normed { norm.load(layer, name, len).map(Some) } else { Ok(bare) };
        Ok(Self {
            sizes,
            input: Linear::plain(layer, "ssm_in", [n_embd, 2 * d_inner])?,
            convolution: CausalConv::load(layer, "ssm_conv1d", [d_conv, d_inner], Bias::Required)?,
            x_proj: Linear::plain(layer, "ssm_x", [d_inner, dt_rank + 2 * d_state])?,
            norms: [
                load_norm("ssm_dt_norm", dt_rank)?,
                load_norm("ssm_b_norm", d_state)?,
                load_norm("ssm_c_norm", d_state)?,
            ],
            dt: Linear::load(layer, "ssm_dt", [dt_rank, d_inner], Bias::Required)?,
            scan: SelectiveScan::load(layer, sizes, [[d_state, d_inner], [d_inner, 1]])?,
            output: Linear::plain(layer, "ssm_out", [d_inner, n_embd])?,
        })
    }
}

impl Block for Mamba {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let SsmHparams { d_inner, d_state, n_head: dt_rank, .. } = self.sizes;
        let [x, gate] = self.input.forward(builder, x).split([d_inner, d_inner]);
        let x = self.convolution.forward(builder, x).unary(Unary::SILU);
        let selected = self.x_proj.forward(builder, x).split([dt_rank, d_state, d_state]);
        let [dt, b, c] = [0, 1, 2].map(|part| self.norms[part].forward(builder, selected[part]));
        let y = self.scan.apply(builder, x, self.dt.forward(builder, dt.contiguous()), [b, c]);
        self.output.forward(builder, gate.glu(y, Glu::SWIGLU))
    }
}

/// Mamba-2, which has heads.
pub struct Mamba2 {
    sizes: SsmHparams,
    input: Linear,
    convolution: CausalConv,
    dt_bias: Weight,
    scan: SelectiveScan,
    norm: Option<Norm>,
    output: Linear,
}

impl Mamba2 {
    pub fn load(layer: &Scope<'_>, norm: NormKind) -> Result<Self> {
        let sizes = SsmHparams::of(layer)?;
        let n_embd = layer.hparams.n_embd;
        let SsmHparams { d_conv, d_inner, d_state, n_head, n_group } = sizes;
        let channels = d_inner + 2 * n_group * d_state;
        let load_norm = || norm.load_shaped(layer, "ssm_norm", [d_inner / n_group, n_group]);
        Ok(Self {
            sizes,
            input: Linear::plain(layer, "ssm_in", [n_embd, d_inner + channels + n_head])?,
            convolution: CausalConv::load(layer, "ssm_conv1d", [d_conv, channels], Bias::Optional)?,
            dt_bias: layer.weight("ssm_dt.bias", [n_head])?,
            scan: SelectiveScan::load(layer, sizes, [[1, n_head]; 2])?,
            norm: layer.offers("ssm_norm.weight").then(load_norm).transpose()?,
            output: Linear::plain(layer, "ssm_out", [d_inner, n_embd])?,
        })
    }
}

impl Block for Mamba2 {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let SsmHparams { d_inner, d_state, n_head, n_group, .. } = self.sizes;
        let map = n_group * d_state;
        let [gate, xbc, dt] = self.input.forward(builder, x).split([d_inner, d_inner + 2 * map, n_head]);
        let [x, b, c] = self.convolution.forward(builder, xbc).unary(Unary::SILU).split([d_inner, map, map]);
        let y = gate.glu(self.scan.apply(builder, x, dt + builder.weight(self.dt_bias), [b, c]), Glu::SWIGLU);
        self.output.forward(builder, self.norm.forward(builder, y.unflatten(0, d_inner / n_group)).flatten_rows())
    }
}
