//! Beam: gated attention with SWA, and MoE.

use crate::architectures::prelude::*;

/// The `nth` residual sum gives its branch `1 / nth` of the variance, so the residual stream keeps its size.
pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let scale = keys.or("attention.temperature_scale", 0.1)?;
    let length = keys.or("attention.temperature_length", 2048)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let spec = qk_norm_attention(layer, &swa_pattern, SwaRope::Trained)?.rope_if_swa();
        let mut attention = spec.load(layer)?;
        attention.head_steps[0].push(spec.swa.is_none().then_some(Temperature {
            scale,
            length,
            offset: 1.0,
            smooth: true,
        }));
        let gate = Linear::load(layer, "attn_gate", [spec.n_embd, spec.widths()[0]], Bias::Never)?
            .shard_rows(layer, layer.attention_shards());
        let by_head = layer.weight("attn_gate.bias", [spec.n_head])?;
        let biased = step(move |builder, x| {
            (x.unflatten(0, spec.head_dim_k) + builder.weight(by_head).unflatten(0, 1)).flatten_rows()
        });
        attention.gate = Some(((gate, biased), step(|_, x| x.unary(Unary::SIGMOID))).boxed());
        let experts = MoeSpec { shared: None, ..MoeSpec::from_file(layer, Gating::Sigmoid)? };
        let mut block = Layer::sandwich(layer, norm, attention, experts.load_or_dense(layer)?)?;
        for (sum, nth) in block.mixing.iter_mut().chain(&mut block.pointwise).zip(2 * layer.index() + 2..) {
            sum.scale = (nth as f32).sqrt().recip();
            sum.kept = ((nth - 1) as f32 / nth as f32).sqrt();
        }
        Ok(block)
    })?;
    decoder.capped(model, 0.0)?.boxed()
}
