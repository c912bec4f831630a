//! A weight matrix with all that may come with it: a factor, a bias and the adapters in use.

use anyhow::Result;
use ggml_abi::{ggml_backend_dev_type, ggml_prec};
use ggml_client::{Tensor, Type};

use super::{Block, Chosen};
use crate::{GraphBuilder, LoraWeights, Scope, Weight};

/// The matrices that get a factor in a model that is made without a file. A file may give any matrix one.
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
    /// `shape` is `[inputs, outputs]`, or for experts `[inputs, outputs, experts]`.
    pub fn load<const N: usize>(scope: &Scope<'_>, name: &str, shape: [usize; N], bias: Bias) -> Result<Self> {
        let (experts, scale) = (shape.get(2).copied().unwrap_or(1), format!("{name}.scale"));
        let factors = scope.factors(&scale);
        Ok(Self {
            weight: scope.weight(&format!("{name}.weight"), shape)?,
            scale: if SCALED.contains(&name) {
                factors.optional(&scale, [experts])?
            } else {
                factors.if_present(&scale, [experts])?
            },
            bias: bias.load(scope, name, [shape[1], experts])?,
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
        Ok(head)
    }

    /// Applies several matrices to one input. Their nodes are in the order in which backends fuse them.
    /// Each entry of `x`, `[inputs, 1 or used, entries]`, goes to its `chosen` experts, if there are any.
    pub fn apply_all<'g, const N: usize>(
        linears: [&Self; N],
        pass: &GraphBuilder<'g>,
        x: Tensor<'g>,
        chosen: Option<Chosen<'g>>,
    ) -> [Tensor<'g>; N] {
        let mut transformed = None;
        let products = linears.map(|linear| {
            let fold = pass.traits.folds.get(&linear.weight);
            linear.multiply(
                pass,
                fold.map_or(x, |fold| *transformed.get_or_insert_with(|| fold.input(pass, x))),
                chosen,
            )
        });
        let results = std::array::from_fn(|at| linears[at].adjust(pass, x, chosen, products[at]));
        if N > 1 {
            // The CPU fuses adjacent mul_mats. GPU backends fuse each with its scale and bias.
            for node in if linears[0].is_on_cpu(pass) { products } else { results } {
                node.emit();
            }
        }
        results
    }

    fn is_on_cpu(&self, pass: &GraphBuilder<'_>) -> bool {
        let memory = pass.host.weight(self.weight).storage().buffer_type();
        memory.is_host() || memory.device().is_none_or(|device| device.kind() == Some(ggml_backend_dev_type::CPU))
    }

    /// By the matrix alone.
    pub(super) fn product<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, chosen: Option<Chosen<'g>>) -> Tensor<'g> {
        self.multiply(pass, pass.traits.folds.get(&self.weight).map_or(x, |fold| fold.input(pass, x)), chosen)
    }

    /// By the matrix as the file has it.
    fn multiply<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, chosen: Option<Chosen<'g>>) -> Tensor<'g> {
        let product = chosen.map_or_else(|| pass.weight(self.weight).mul_mat(x), |it| it.product(pass, self.weight, x));
        let product = if pass.traits.needs_q8_activations.contains(&self.weight) {
            product.with_src_prec(ggml_prec::Q8)
        } else {
            product
        };
        // NVFP4's factor comes afterwards, so its sums can be far larger than its results.
        let overflows_f16 = pass.traits.arch.overflows_f16 || pass.host.weight(self.weight).ty() == Type::NVFP4;
        if overflows_f16 { product.with_acc_prec(ggml_prec::BF16) } else { product }
    }

    /// From the product `y` of `x` to the result.
    pub(super) fn adjust<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        x: Tensor<'g>,
        chosen: Option<Chosen<'g>>,
        mut y: Tensor<'g>,
    ) -> Tensor<'g> {
        let ids = chosen.map(|chosen| chosen.ids);
        let weight = |weight| chosen.map_or_else(|| pass.weight(weight), |chosen| chosen.weight(pass, weight));
        if let Some(scale) = self.scale.map(weight) {
            let of_chosen =
                |ids: Tensor<'g>| scale.reshape([1, scale.dim(0)]).repeat([1, scale.dim(0), ids.dim(1)]).get_rows(ids);
            y = y * ids.map_or(scale, of_chosen);
        }
        for LoraWeights { a, b, scale } in pass.host.adapters(self.weight) {
            y = y + product(pass.graph.import(b), product(pass.graph.import(a), x, ids), ids) * scale;
        }
        match (self.bias.map(weight), ids) {
            (None, _) => y,
            (Some(bias), None) => y + bias,
            (Some(biases), Some(ids)) => y.add_id(biases, ids),
        }
    }
}

fn product<'g>(matrix: Tensor<'g>, x: Tensor<'g>, ids: Option<Tensor<'g>>) -> Tensor<'g> {
    match ids {
        None => matrix.mul_mat(x),
        Some(ids) => matrix.mul_mat_id(x, ids),
    }
}

impl Block for Linear {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        Self::apply_all([self], pass, x, None)[0]
    }
}
