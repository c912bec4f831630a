//! Mamba's state-space blocks.

use anyhow::Result;
use ggml_client::{Glu, Tensor, Unary};

use super::{Bias, Block, Convolution, Linear, Norm, NormKind, State, StateSpace, by_group, in_group};
use crate::{GraphBuilder, Scope, Weight};

/// The part that both versions share: a scan, with a path around it.
pub struct Scan {
    state: State,
    heads: usize,
    state_size: usize,
    decay: Weight,
    skip: Weight,
}

impl Scan {
    /// The shapes are those of the decay and of the factor of the path around.
    pub fn load(layer: &Scope<'_>, sizes: StateSpace, [decay, skip]: [[usize; 2]; 2]) -> Result<Self> {
        Ok(Self {
            state: State::load(layer, sizes.state_size * sizes.inner),
            heads: skip[0] * skip[1],
            state_size: sizes.state_size,
            decay: layer.weight("ssm_a", decay)?,
            skip: layer.weight("ssm_d", skip)?,
        })
    }

    /// All operands have a row for each entry, and so has the result.
    pub fn apply<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        x: Tensor<'g>,
        steps: Tensor<'g>,
        maps: [Tensor<'g>; 2],
    ) -> Tensor<'g> {
        let by_head = |weight| {
            let weight = pass.weight(weight);
            weight.reshape([weight.n_elements() / self.heads, self.heads])
        };
        let (x, maps) = (x.unflatten(0, x.dim(0) / self.heads), maps.map(|map| map.unflatten(0, self.state_size)));
        let y = by_group(pass, |group| {
            let (table, maps) = (self.state.table(pass, group), maps.map(|map| in_group(map, group, 2)));
            let results = in_group(x, group, 2).ssm_scan(
                table,
                in_group(steps, group, 1),
                by_head(self.decay),
                maps,
                State::snapshots(pass, group),
            );
            self.state.keep(pass, group, results)
        });
        y + (x * by_head(self.skip)).flatten_rows()
    }
}

/// The first version, in which each channel has step sizes of its own.
pub struct Mamba {
    sizes: StateSpace,
    input: Linear,
    convolution: Convolution,
    select: Linear,
    /// For the step sizes, and the maps into and out of the state.
    norms: [Option<Norm>; 3],
    steps: Linear,
    scan: Scan,
    output: Linear,
}

impl Mamba {
    /// With `normed`, the norms of what is selected have weights.
    pub fn load(layer: &Scope<'_>, norm: NormKind, normed: bool) -> Result<Self> {
        let (sizes, width) = (StateSpace::of(layer)?, layer.hparams.n_embd);
        let StateSpace { taps, inner, state_size, heads: rank, .. } = sizes;
        let bare = layer.keys.or("ssm.dt_b_c_rms", false)?.then(|| norm.bare());
        let load_norm = |name, len| if normed { norm.load(layer, name, len).map(Some) } else { Ok(bare) };
        Ok(Self {
            sizes,
            input: Linear::plain(layer, "ssm_in", [width, 2 * inner])?,
            convolution: Convolution::load(layer, "ssm_conv1d", [taps, inner], Bias::Required)?,
            select: Linear::plain(layer, "ssm_x", [inner, rank + 2 * state_size])?,
            norms: [
                load_norm("ssm_dt_norm", rank)?,
                load_norm("ssm_b_norm", state_size)?,
                load_norm("ssm_c_norm", state_size)?,
            ],
            steps: Linear::load(layer, "ssm_dt", [rank, inner], Bias::Required)?,
            scan: Scan::load(layer, sizes, [[state_size, inner], [inner, 1]])?,
            output: Linear::plain(layer, "ssm_out", [inner, width])?,
        })
    }
}

impl Block for Mamba {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let StateSpace { inner, state_size, heads: rank, .. } = self.sizes;
        let [x, gate] = self.input.forward(pass, x).split([inner, inner]);
        let x = self.convolution.forward(pass, x).unary(Unary::SILU);
        let selected = self.select.forward(pass, x).split([rank, state_size, state_size]);
        let [steps, b, c] = [0, 1, 2].map(|part| self.norms[part].forward(pass, selected[part]));
        let y = self.scan.apply(pass, x, self.steps.forward(pass, steps.contiguous()), [b, c]);
        self.output.forward(pass, gate.glu(y, Glu::SWIGLU))
    }
}

/// The second version, which has heads.
pub struct Mamba2 {
    sizes: StateSpace,
    input: Linear,
    convolution: Convolution,
    step_bias: Weight,
    scan: Scan,
    norm: Option<Norm>,
    output: Linear,
}

impl Mamba2 {
    pub fn load(layer: &Scope<'_>, norm: NormKind) -> Result<Self> {
        let (sizes, width) = (StateSpace::of(layer)?, layer.hparams.n_embd);
        let StateSpace { taps, inner, state_size, heads, groups } = sizes;
        let channels = inner + 2 * groups * state_size;
        let load_norm = || norm.load_shaped(layer, "ssm_norm", [inner / groups, groups]);
        Ok(Self {
            sizes,
            input: Linear::plain(layer, "ssm_in", [width, inner + channels + heads])?,
            convolution: Convolution::load(layer, "ssm_conv1d", [taps, channels], Bias::Optional)?,
            step_bias: layer.weight("ssm_dt.bias", [heads])?,
            scan: Scan::load(layer, sizes, [[1, heads]; 2])?,
            norm: layer.offers("ssm_norm.weight").then(load_norm).transpose()?,
            output: Linear::plain(layer, "ssm_out", [inner, width])?,
        })
    }
}

impl Block for Mamba2 {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let StateSpace { inner, state_size, heads, groups, .. } = self.sizes;
        let map = groups * state_size;
        let [gate, mixed, steps] = self.input.forward(pass, x).split([inner, inner + 2 * map, heads]);
        let [x, b, c] = self.convolution.forward(pass, mixed).unary(Unary::SILU).split([inner, map, map]);
        let y = gate.glu(self.scan.apply(pass, x, steps + pass.weight(self.step_bias), [b, c]), Glu::SWIGLU);
        self.output.forward(pass, self.norm.forward(pass, y.unflatten(0, inner / groups)).flatten_rows())
    }
}
