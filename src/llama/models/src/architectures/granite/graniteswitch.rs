//! Granite Switch.

use std::sync::Arc;

use crate::architectures::prelude::*;

/// The index of each token's adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
struct AdapterIds;

impl TensorKey for AdapterIds {}

struct Adapter {
    /// From 1 on, since 0 stands for no adapter.
    id: usize,
    /// The token that activates it, and the one that the layers read in its place.
    trigger: i32,
    substitute: usize,
}

/// The change that each token's adapter makes to a matrix's result.
fn adapter(layer: &Scope<'_>, name: &str, [inputs, outputs]: [usize; 2]) -> Result<impl Block + use<>> {
    let rank = layer.size("adapters.lora_rank")?;
    let count = layer.keys.get::<usize>("adapters.count")? + 1;
    let factors = [
        layer.weight(&format!("{name}.lora_a"), [inputs, rank, count])?,
        layer.weight(&format!("{name}.lora_b"), [rank, outputs, count])?,
    ];
    Ok(step(move |builder, x| {
        factors
            .iter()
            .fold(x.unflatten(1, 1), |x, &it| builder.weight(it).mul_mat_id(x, builder.saved(AdapterIds)))
            .flatten_rows()
    }))
}

fn switched_layer(layer: &Scope<'_>, norm: NormKind, spec: AttentionSpec) -> Result<Layer> {
    let n_embd = spec.n_embd;
    let n_ff = layer.of(&layer.hparams.n_ff);
    let widths = spec.widths();
    layer.ignore_scales("attn_qkv attn_output ffn_gate ffn_up ffn_down");
    let shards = layer.ffn_shards("");
    let switched = |name: &str, shape, shard: &dyn Fn(Linear) -> Linear| {
        let matrix = shard(Linear::plain(layer, name, shape)?);
        let change = adapter(layer, name, shape)?;
        anyhow::Ok(step(move |builder, x| matrix.forward(builder, x) + change.forward(builder, x)))
    };
    let [q, k, v] = [0, 1, 2].map(|part| adapter(layer, ["attn_q", "attn_k", "attn_v"][part], [n_embd, widths[part]]));
    let attention = spec.load(layer)?;
    let changes = [q?, k?, v?];
    let output = switched("attn_output", [widths[0], n_embd], &|matrix| matrix)?;
    let mixer = step(move |builder, x| {
        let projected = attention.projections.apply(builder, x);
        let qkv =
            [0, 1, 2].map(|part| attention.prepare(builder, part, projected[part] + changes[part].forward(builder, x)));
        output.forward(builder, attention.sdpa.attend(builder, qkv))
    });
    let gate = switched("ffn_gate", [n_embd, n_ff], &|matrix| matrix.shard_rows(layer, shards))?;
    let up = switched("ffn_up", [n_embd, n_ff], &|matrix| matrix.shard_rows(layer, shards))?;
    let down = switched("ffn_down", [n_ff, n_embd], &|matrix| matrix.shard_columns(layer, shards, n_ff))?;
    let feed_forward = step(move |builder, x| {
        down.forward(builder, Activation::Silu.gate(gate.forward(builder, x), up.forward(builder, x)))
    });
    let mut block = Layer::pre_norm(layer, norm, mixer, feed_forward)?;
    // There is an adapter for every token, so no row can be dropped before the last matrix.
    block.mixing.append(&mut block.pointwise);
    Ok(block)
}

/// Granite with LoRA adapters built in, each of which a token of its own activates. One more attention head, whose
/// values are the adapters' indices, carries the choice to later tokens.
pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let hparams = model.hparams;
    let norm = NormKind::rms(model)?;
    let scales = MupScales::NONE.read(model.keys)?;
    let triggers: Vec<i32> = keys.required_list("adapters.token_ids_activate")?;
    let substitutes: Vec<usize> = keys.required_list("adapters.token_ids_substitute")?;
    let count = keys.get("adapters.count")?;
    let gain = keys.or("adapters.router_gain", 15.0f32)?;
    let has_rope = keys.or("rope.scaling.finetuned", true)?;
    ensure!([triggers.len(), substitutes.len()] == [count; 2], "each of the {count} adapters needs its two tokens");
    ensure!(substitutes.iter().all(|&token| token < hparams.n_vocab), "an adapter's substitute is no token");
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let spec =
            AttentionSpec { fused: true, bias: Bias::Unusual, output_bias: Bias::Unusual, ..scales.attention(layer)? };
        Ok(switched_layer(layer, norm, spec.rope_if(has_rope))?.with_branch_scale(scales.branch))
    })?;
    let last = model.layer(hparams.n_layer);
    let table = Embedding { token_scale: scales.embedding, ..Embedding::load(model)? };
    let router =
        AttentionSpec { n_head: 1, n_head_kv: 1, scale: Some(1.0), ..AttentionSpec::of(&last) }.load_sdpa(&last)?;
    let head_dim = hparams.head_dim_k;
    let adapters: Arc<[Adapter]> = (1..)
        .zip(triggers)
        .zip(substitutes)
        .map(|((id, trigger), substitute)| Adapter { id, trigger, substitute })
        .collect();
    decoder.open.push(step(move |builder, _| {
        type PerToken = Box<dyn Fn(&BatchToken, Option<&Adapter>) -> f32 + Send>;
        let input = |name, value: PerToken| {
            let adapters = adapters.clone();
            builder
                .per_token(name, move |token| value(token, adapters.iter().rfind(|it| Some(it.trigger) == token.token)))
        };
        let keys = input("inp_switch_keys", Box::new(move |_, adapter| adapter.map_or(-gain, |_| gain)));
        let values = input("inp_switch_values", Box::new(|_, adapter| adapter.map_or(0.0, |it| it.id as f32)));
        let tokens = input(
            "inp_switch_tokens",
            Box::new(|token, adapter| adapter.map_or(token.token.unwrap_or(0) as f32, |it| it.substitute as f32)),
        );
        let qkv = [builder.graph.filled(keys.shape(), 1.0), keys, values]
            .map(|it| it.reshape([1, 1, it.dim(0)]).pad([head_dim - 1, 0, 0, 0]));
        let chosen = router.attend(builder, qkv).narrow(0, 0, 1).clamp(0.0, count as f32);
        builder.save(AdapterIds, chosen.scale_bias(1.0, 0.5).cast(Type::I32));
        table.rows(builder, tokens.cast(Type::I32))
    }));
    Transformer { logit_scale: scales.logits.recip(), ..decoder }.boxed()
}
