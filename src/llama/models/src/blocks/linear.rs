//! A weight matrix with all that may come with it: a scale, a bias and LoRA adapters.

use anyhow::Result;
use ggml_abi::{ggml_backend_dev_type, ggml_prec};
use ggml_client::{Tensor, Type};

use super::{Block, ExpertIds};
use crate::{GraphBuilder, LoraWeights, Scope, ShardAxis, ShardGroup, Weight};

/// The matrices that get a `.scale` in a model that is made without a file. A file may give any matrix one.
const SCALED: &[&str] = &[
    "attn_q",
    "attn_k",
    "attn_v",
    "attn_qkv",
    "attn_gate",
    "attn_output",
    "ffn_gate",
    "ffn_up",
    "ffn_down",
    "ffn_gate_shexp",
    "ffn_up_shexp",
    "ffn_down_shexp",
    "ffn_gate_exps",
    "ffn_up_exps",
    "ffn_down_exps",
    "ffn_gate_up_exps",
    "ssm_in",
    "ssm_out",
    "ssm_alpha",
    "ssm_beta",
];

/// Whether an architecture has a bias in some place. One that a file has is used in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bias {
    /// A tensor of that name is something else.
    Never,
    Unusual,
    Optional,
    Required,
}

impl Bias {
    pub fn load<const N: usize>(self, scope: &Scope<'_>, name: &str, shape: [usize; N]) -> Result<Option<Weight>> {
        let name = format!("{name}.bias");
        match self {
            Self::Never => Ok(None),
            Self::Unusual => scope.if_present(&name, shape),
            Self::Optional => scope.optional(&name, shape),
            Self::Required => scope.weight(&name, shape).map(Some),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Linear {
    pub weight: Weight,
    pub scale: Option<Weight>,
    pub bias: Option<Weight>,
}

impl Linear {
    /// `shape` is `[inputs, outputs]`, or for experts `[inputs, outputs, n_expert]`.
    pub fn load<const N: usize>(scope: &Scope<'_>, name: &str, shape: [usize; N], bias: Bias) -> Result<Self> {
        let n_expert = shape.get(2).copied().unwrap_or(1);
        let scale = format!("{name}.scale");
        let scale_scope = scope.scale_scope(&scale);
        Ok(Self {
            weight: scope.weight(&format!("{name}.weight"), shape)?,
            scale: if SCALED.contains(&name) {
                scale_scope.optional(&scale, [n_expert])?
            } else {
                scale_scope.if_present(&scale, [n_expert])?
            },
            bias: bias.load(scope, name, [shape[1], n_expert])?,
        })
    }

    /// A matrix that files may lack.
    pub fn optional(scope: &Scope<'_>, name: &str, shape: [usize; 2], bias: Bias) -> Result<Option<Self>> {
        scope.offers(&format!("{name}.weight")).then(|| Self::load(scope, name, shape, bias)).transpose()
    }

    /// A matrix with no bias, unless the file has one.
    pub fn plain<const N: usize>(scope: &Scope<'_>, name: &str, shape: [usize; N]) -> Result<Self> {
        Self::load(scope, name, shape, Bias::Unusual)
    }

    /// A matrix that has a bias.
    pub fn biased(scope: &Scope<'_>, name: &str, shape: [usize; 2]) -> Result<Self> {
        Self::load(scope, name, shape, Bias::Required)
    }

    /// A matrix that only some files have, of whatever shape.
    pub fn as_found(scope: &Scope<'_>, name: &str) -> Result<Option<Self>> {
        scope
            .shape(&format!("{name}.weight"))
            .map(|[inputs, outputs, ..]| Self::plain(scope, name, [inputs, outputs]))
            .transpose()
    }

    /// Under tensor parallelism, each device computes some of the results.
    pub fn shard_rows(self, scope: &Scope<'_>, group: Option<ShardGroup>) -> Self {
        scope.shard_along(self.weight, group, 1);
        if let Some(bias) = self.bias {
            scope.shard_along(bias, group, 0);
        }
        self
    }

    /// The same for a fused matrix, whose rows are segments of these lengths.
    pub fn shard_segments(self, scope: &Scope<'_>, group: Option<ShardGroup>, segments: &[usize]) -> Self {
        scope.shard(self.weight, group, ShardAxis::Outputs { axis: 1, segments: segments.to_vec() });
        if let Some(bias) = self.bias {
            scope.shard(bias, group, ShardAxis::Outputs { axis: 0, segments: segments.to_vec() });
        }
        self
    }

    /// Under tensor parallelism, each device multiplies some of the `n_parts` parts of the input.
    pub fn shard_columns(self, scope: &Scope<'_>, group: Option<ShardGroup>, n_parts: usize) -> Self {
        scope.shard(self.weight, group, ShardAxis::Inputs { n_parts });
        self
    }

    /// For the model's last matrix: each device computes some of the logits.
    pub fn shard_as_output(self, model: &Scope<'_>) -> Self {
        self.shard_rows(model, Some(ShardGroup::Output))
    }

    /// The matrix that gives logits. Where a file has none, the token table serves.
    pub fn head(model: &Scope<'_>) -> Result<Self> {
        let shape = [model.hparams.n_embd, model.hparams.n_vocab];
        let head = match Self::optional(model, "output", shape, Bias::Unusual)? {
            Some(own) => own,
            None => Self {
                weight: model.weight("token_embd.weight", shape)?,
                scale: None,
                bias: Bias::Unusual.load(model, "output", [shape[1]])?,
            },
        };
        model.set_output(head.weight, head.scale);
        Ok(head.shard_as_output(model))
    }

    /// Applies several matrices to one input. Their nodes are in the order in which backends fuse them. Each token of
    /// `x`, `[inputs, 1 or n_expert_used, n_tokens]`, goes to its `chosen` experts, if there are any.
    pub fn apply_all<'g, const N: usize>(
        linears: [&Self; N],
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        chosen: Option<ExpertIds<'g>>,
    ) -> [Tensor<'g>; N] {
        let mut transformed = None;
        let mul_mats = linears.map(|linear| {
            let fold = builder.traits.folds.get(&linear.weight);
            linear.mul_mat_unfolded(
                builder,
                fold.map_or(x, |fold| *transformed.get_or_insert_with(|| fold.input(builder, x))),
                chosen,
            )
        });
        let results = std::array::from_fn(|at| linears[at].adjust(builder, x, chosen, mul_mats[at]));
        if N > 1 {
            // The CPU fuses adjacent mul_mats. GPU backends fuse each with its scale and bias.
            for node in if linears[0].is_on_cpu(builder) { mul_mats } else { results } {
                node.emit();
            }
        }
        results
    }

    fn is_on_cpu(&self, builder: &GraphBuilder<'_>) -> bool {
        let memory = builder.host.weight(self.weight).storage().buffer_type();
        memory.is_host() || memory.device().is_none_or(|device| device.kind() == Some(ggml_backend_dev_type::CPU))
    }

    /// Without the scale, the bias and LoRA.
    pub(super) fn mul_mat<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        chosen: Option<ExpertIds<'g>>,
    ) -> Tensor<'g> {
        self.mul_mat_unfolded(
            builder,
            builder.traits.folds.get(&self.weight).map_or(x, |fold| fold.input(builder, x)),
            chosen,
        )
    }

    /// With the matrix as the file has it. If it has a Hadamard transform folded in, `x` must have been transformed.
    fn mul_mat_unfolded<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        chosen: Option<ExpertIds<'g>>,
    ) -> Tensor<'g> {
        let mul_mat =
            chosen.map_or_else(|| builder.weight(self.weight).mul_mat(x), |it| it.mul_mat(builder, self.weight, x));
        let mul_mat = if builder.traits.needs_q8_activations.contains(&self.weight) {
            mul_mat.with_src_prec(ggml_prec::Q8)
        } else {
            mul_mat
        };
        // NVFP4's scale comes afterwards, so its sums can be far larger than its results.
        let overflows_f16 = builder.traits.arch.overflows_f16 || builder.host.weight(self.weight).ty() == Type::NVFP4;
        if overflows_f16 { mul_mat.with_acc_prec(ggml_prec::BF16) } else { mul_mat }
    }

    /// Applies the scale, LoRA and the bias to `y`, the `mul_mat` of `x`.
    pub(super) fn adjust<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        chosen: Option<ExpertIds<'g>>,
        mut y: Tensor<'g>,
    ) -> Tensor<'g> {
        let ids = chosen.map(|chosen| chosen.ids);
        let weight = |weight| chosen.map_or_else(|| builder.weight(weight), |chosen| chosen.weight(builder, weight));
        if let Some(scale) = self.scale.map(weight) {
            let of_chosen =
                |ids: Tensor<'g>| scale.reshape([1, scale.dim(0)]).repeat([1, scale.dim(0), ids.dim(1)]).get_rows(ids);
            y = y * ids.map_or(scale, of_chosen);
        }
        for LoraWeights { a, b, scale } in builder.host.adapters(self.weight) {
            y = y + mul_mat(builder.graph.import(b), mul_mat(builder.graph.import(a), x, ids), ids) * scale;
        }
        match (self.bias.map(weight), ids) {
            (None, _) => y,
            (Some(bias), None) => y + bias,
            (Some(biases), Some(ids)) => y.add_id(biases, ids),
        }
    }
}

fn mul_mat<'g>(matrix: Tensor<'g>, x: Tensor<'g>, ids: Option<Tensor<'g>>) -> Tensor<'g> {
    match ids {
        None => matrix.mul_mat(x),
        Some(ids) => matrix.mul_mat_id(x, ids),
    }
}

impl Block for Linear {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        Self::apply_all([self], builder, x, None)[0]
    }
}
