//! The layer of DeepSeek V4 and of its draft models: attention and MoE, each inside a hyper-connection (mHC).

use anyhow::Result;
use ggml_client::Type;

use super::{
    Activation, Bias, Block, Embedding, Gating, HcMixing, HyperConnection, MoeSpec, NormKind, RouterSpec, Steps,
    shared_clamp_key, step,
};
use crate::{InputKind, Scope, TensorKey};

/// The first layers may route by a hash table of tokens. Images may have a selection bias of their own.
fn dsv4_moe(layer: &Scope<'_>, single_pass: bool) -> Result<impl Block + use<>> {
    let limited = |key| Activation::silu_within(layer, key, Activation::ClampedSilu);
    let mut spec = MoeSpec::from_file(layer, Gating::SqrtSoftplus)?.activated(limited(shared_clamp_key(layer)?)?);
    let RouterSpec { n_expert, n_expert_used, .. } = spec.router;
    let hashed = !single_pass && layer.index() < layer.keys.or("hash_layer_count", 0)?;
    spec.expert.activation = limited("swiglu_clamp_exp")?;
    spec.router.normalize &= !single_pass || n_expert_used > 1;
    spec.router.selection_bias = if hashed { Bias::Never } else { Bias::Optional };
    let table = hashed
        .then(|| layer.indices("ffn_gate_tid2eid.weight", [n_expert_used, layer.hparams.n_vocab], Type::I32, n_expert));
    let table = table.transpose()?;
    let for_images = layer.if_present("exp_probs_b_vl.bias", [n_expert])?;
    let experts = spec.load(layer)?;
    Ok(step(move |builder, x| {
        let router = &experts.router;
        let text = builder.key.input_kind == InputKind::Tokens;
        let selection_bias = if text { router.selection_bias } else { for_images.or(router.selection_bias) };
        let look_up = |ids| match table {
            Some(table) if text => builder.weight(table).get_rows(Embedding::ids(builder)),
            _ => ids,
        };
        experts.apply_route(
            builder,
            x,
            router.route_with_bias(builder, router.logits.forward(builder, x), selection_bias, look_up),
        )
    }))
}

/// The weights by which the next branch reads the residual streams.
#[derive(Clone, Copy, Debug, PartialEq)]
struct PreWeights;

impl TensorKey for PreWeights {}

/// With `single_pass`, from V4.1 on, each branch reads the residual streams with weights that the one before computed.
pub fn dsv4_layer(
    layer: &Scope<'_>,
    norm: NormKind,
    attention: impl Block + 'static,
    single_pass: bool,
) -> Result<Box<dyn Block>> {
    if !single_pass {
        return Ok(
            HyperConnection::layer(layer, norm, HcMixing::Stochastic, attention, dsv4_moe(layer, false)?)?.boxed()
        );
    }
    let half = |prefix, branch: Box<dyn Block>, first: bool| {
        let connection = HyperConnection::load(layer, prefix, norm, HcMixing::Stochastic)?;
        anyhow::Ok(step(move |builder, x| {
            connection.apply(builder, x, |streams, weights| {
                let input = if first {
                    streams.narrow(1, 0, 1).flatten_rows()
                } else {
                    streams.dsv4_hc_pre(builder.saved(PreWeights))
                };
                builder.save(PreWeights, weights);
                branch.forward(builder, input)
            })
        }))
    };
    let mixing = half("hc_attn_", (norm.named(layer, "attn_norm")?, attention).boxed(), layer.index() == 0)?;
    Ok((mixing, half("hc_ffn_", (norm.named(layer, "ffn_norm")?, dsv4_moe(layer, true)?).boxed(), false)?).boxed())
}

/// Merges the residual streams into one, after the last layer.
pub fn dsv4_output(model: &Scope<'_>, norm: NormKind, single_pass: bool) -> Result<Steps> {
    let last_reading = step(|builder, x| {
        let weights = if builder.outputs_selected() {
            builder.saved(PreWeights).get_rows(builder.output_ids())
        } else {
            builder.saved(PreWeights)
        };
        x.unflatten(0, x.dim(0) / weights.dim(0)).dsv4_hc_pre(weights)
    });
    Ok(if single_pass { Steps::of(last_reading) } else { Steps::of(HyperConnection::closing(model, norm)?) })
}
