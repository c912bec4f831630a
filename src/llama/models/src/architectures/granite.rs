//! IBM's Granite and OpenBMB's MiniCPM: Llama with a factor on the embeddings, the scores, each branch and the logits.

use std::sync::Arc;

use super::llama::dense_or_experts;
use super::prelude::*;

pub const ALL: Family = &[
    ("granite", granite),
    ("granitemoe", granite_experts),
    ("granite_swa", granite_windowed),
    ("graniteswitch", granite_switch),
    ("minicpm", minicpm),
];

#[derive(Clone, Copy)]
pub struct Factors {
    pub embedding: f32,
    pub scores: Option<f32>,
    pub branch: f32,
    /// The logits are divided by it.
    pub logits: f32,
}

impl Factors {
    pub const NONE: Self = Self { embedding: 1.0, scores: None, branch: 1.0, logits: 1.0 };

    /// MiniCPM's, which older files do not state.
    pub fn of_minicpm(dims: &Hparams) -> Self {
        Self {
            embedding: 12.0,
            scores: None,
            branch: 1.4 / (dims.n_layer as f32).sqrt(),
            logits: 256.0 / dims.n_embd as f32,
        }
    }

    /// With those that the file gives in place of these.
    pub fn read(self, keys: Keys<'_>) -> Result<Self> {
        let read = |key, default: f32| {
            keys.optional::<f32>(key).map(|it| it.map_or(default, |it| if it == 0.0 { 1.0 } else { it }))
        };
        Ok(Self {
            embedding: read("embedding_scale", self.embedding)?,
            scores: keys.optional("attention.scale")?.filter(|&scale| scale != 0.0),
            branch: read("residual_scale", self.branch)?,
            logits: read("logit_scale", self.logits)?,
        })
    }

    pub fn apply(self, mut decoder: Transformer) -> Transformer {
        (decoder.embedding.scale, decoder.logit_scale) = (self.embedding, self.logits.recip());
        decoder
    }

    pub fn attention(self, layer: &Scope<'_>) -> Result<AttentionSpec> {
        Ok(AttentionSpec { scale: self.scores, output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, Normal)? })
    }
}

/// The vision models add more features of an image before some of the layers.
fn scaled(model: &Scope<'_>, factors: Factors, attention: impl Fn(&Scope<'_>) -> Result<AttentionSpec>) -> Assembled {
    let (norm, features) = (NormKind::rms(model)?, model.keys.list::<i32>("deepstack_mapping")?.unwrap_or_default());
    let depth = features.iter().filter(|&&index| index >= 0).collect::<std::collections::HashSet<_>>().len();
    model.set_n_embd_inp(model.hparams.n_embd * (1 + depth));
    let mut decoder = factors.apply(Transformer::decoder(model, norm, |layer| {
        let index =
            features.get(layer.index()).and_then(|&index| usize::try_from(index).ok()).filter(|_| layer.index() > 0);
        ensure!(index.is_none_or(|index| index <= depth), "a layer is given an image's features that there are not");
        let own = Layer::pre_norm(layer, norm, attention(layer)?.load(layer)?, dense_or_experts(layer)?)?;
        Ok((index.map(Embedding::deep_features), own.with_branch_scale(factors.branch)))
    })?);
    if depth > 0 {
        (decoder.embedding.token_scale, decoder.embedding.scale) = (factors.embedding, 1.0);
    }
    decoder.boxed()
}

fn granite(model: &Scope<'_>) -> Assembled {
    let (factors, turns) = (Factors::NONE.read(model.keys)?, model.keys.or("rope.scaling.finetuned", true)?);
    scaled(model, factors, |layer| Ok(factors.attention(layer)?.turning_if(turns)))
}

fn granite_experts(model: &Scope<'_>) -> Assembled {
    let factors = Factors::NONE.read(model.keys)?;
    scaled(model, factors, |layer| factors.attention(layer))
}

fn granite_windowed(model: &Scope<'_>) -> Assembled {
    let (factors, windows) = (Factors::NONE.read(model.keys)?, Windows::sliding(model, 2)?);
    scaled(model, factors, |layer| {
        let spec = AttentionSpec { sinks: true, ..factors.attention(layer)? }.within(
            layer,
            windows.at(layer),
            WindowRope::Same,
        )?;
        Ok(spec.turning_if(layer.setting("attention.rope_pattern")?.unwrap_or(true)))
    })
}

const ADAPTERS: &str = "each entry's adapter";

/// The change that each entry's adapter makes to a matrix's result.
fn adapter(layer: &Scope<'_>, name: &str, [inputs, outputs]: [usize; 2]) -> Result<impl Block + use<>> {
    let (rank, count) = (layer.size("adapters.lora_rank")?, layer.keys.get::<usize>("adapters.count")? + 1);
    let factors = [
        layer.weight(&format!("{name}.lora_a"), [inputs, rank, count])?,
        layer.weight(&format!("{name}.lora_b"), [rank, outputs, count])?,
    ];
    Ok(step(move |pass, x| {
        factors
            .iter()
            .fold(x.unflatten(1, 1), |x, &it| pass.weight(it).mul_mat_id(x, pass.recall(ADAPTERS)))
            .flatten_rows()
    }))
}

fn switched_layer(layer: &Scope<'_>, norm: NormKind, spec: AttentionSpec) -> Result<Layer> {
    let (width, hidden, widths) = (spec.width, layer.of(&layer.hparams.n_ff), spec.widths());
    layer.ignore_factors("attn_qkv attn_output ffn_gate ffn_up ffn_down");
    let switched = |name: &str, shape| {
        let (matrix, change) = (Linear::plain(layer, name, shape)?, adapter(layer, name, shape)?);
        anyhow::Ok(step(move |pass, x| matrix.forward(pass, x) + change.forward(pass, x)))
    };
    let [q, k, v] = [0, 1, 2].map(|part| adapter(layer, ["attn_q", "attn_k", "attn_v"][part], [width, widths[part]]));
    let (attention, changes, output) = (spec.load(layer)?, [q?, k?, v?], switched("attn_output", [widths[0], width])?);
    let mixer = step(move |pass, x| {
        let projected = attention.projections.apply(pass, x);
        let heads =
            [0, 1, 2].map(|part| attention.prepare(pass, part, projected[part] + changes[part].forward(pass, x)));
        output.forward(pass, attention.scores.attend(pass, heads))
    });
    let (gate, up, down) = (
        switched("ffn_gate", [width, hidden])?,
        switched("ffn_up", [width, hidden])?,
        switched("ffn_down", [hidden, width])?,
    );
    let feed_forward =
        step(move |pass, x| down.forward(pass, Activation::Silu.gate(gate.forward(pass, x), up.forward(pass, x))));
    let mut own = Layer::pre_norm(layer, norm, mixer, feed_forward)?;
    // There is an adapter for every entry, so no row can be dropped before the last matrix.
    own.mixing.append(&mut own.pointwise);
    Ok(own)
}

/// Granite with adapters built in, each of which a token of its own turns on. One more head of attention, whose
/// values are the adapters' numbers, carries the choice to later tokens.
fn granite_switch(model: &Scope<'_>) -> Assembled {
    let (keys, dims, norm, factors) =
        (model.keys, model.hparams, NormKind::rms(model)?, Factors::NONE.read(model.keys)?);
    let triggers: Vec<i32> = keys.required_list("adapters.token_ids_activate")?;
    let substitutes: Vec<usize> = keys.required_list("adapters.token_ids_substitute")?;
    let (count, gain, turns) = (
        keys.get("adapters.count")?,
        keys.or("adapters.router_gain", 15.0f32)?,
        keys.or("rope.scaling.finetuned", true)?,
    );
    ensure!([triggers.len(), substitutes.len()] == [count; 2], "each of the {count} adapters needs its two tokens");
    ensure!(substitutes.iter().all(|&token| token < dims.n_vocab), "an adapter's substitute is no token");
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let spec =
            AttentionSpec { fused: true, bias: Bias::Unusual, output_bias: Bias::Unusual, ..factors.attention(layer)? };
        Ok(switched_layer(layer, norm, spec.turning_if(turns))?.with_branch_scale(factors.branch))
    })?;
    let (last, table) =
        (model.layer(dims.n_layer), Embedding { token_scale: factors.embedding, ..Embedding::load(model)? });
    let router =
        AttentionSpec { heads: 1, kv_heads: 1, scale: Some(1.0), ..AttentionSpec::of(&last) }.load_scores(&last)?;
    let (size, adapters): (_, Arc<[_]>) = (dims.head_dim_k, triggers.into_iter().zip(substitutes).collect());
    decoder.open.push(step(move |pass, _| {
        type PerEntry = Box<dyn Fn(&BatchToken, Option<(usize, usize)>) -> f32 + Send>;
        let input = |name, value: PerEntry| {
            let adapters = adapters.clone();
            let find =
                move |token| adapters.iter().rposition(|it| Some(it.0) == token).map(|at| (at + 1, adapters[at].1));
            pass.per_token(name, move |entry| value(entry, find(entry.token)))
        };
        let keys = input("inp_switch_keys", Box::new(move |_, adapter| adapter.map_or(-gain, |_| gain)));
        let values = input("inp_switch_values", Box::new(|_, adapter| adapter.map_or(0.0, |it| it.0 as f32)));
        let tokens = input(
            "inp_switch_tokens",
            Box::new(|entry, adapter| adapter.map_or(entry.token.unwrap_or(0) as f32, |it| it.1 as f32)),
        );
        let lanes = [pass.graph.filled(keys.shape(), 1.0), keys, values]
            .map(|it| it.reshape([1, 1, it.dim(0)]).pad([size - 1, 0, 0, 0]));
        let chosen = router.attend(pass, lanes).narrow(0, 0, 1).clamp(0.0, count as f32);
        pass.remember(ADAPTERS, chosen.scale_bias(1.0, 0.5).cast(Type::I32));
        table.rows(pass, tokens.cast(Type::I32))
    }));
    Transformer { logit_scale: factors.logits.recip(), ..decoder }.boxed()
}

fn minicpm(model: &Scope<'_>) -> Assembled {
    let factors = Factors { scores: None, ..Factors::of_minicpm(model.hparams).read(model.keys)? };
    scaled(model, factors, |layer| factors.attention(layer))
}
