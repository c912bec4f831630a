//! PLaMo 2: Mamba layers between attention layers.

use crate::architectures::prelude::*;

/// The first Mamba's block, with heads.
fn plamo_scan(layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
    let sizes = SsmHparams::of(layer)?;
    let n_embd = layer.hparams.n_embd;
    let SsmHparams { d_conv, d_inner, d_state, n_head, .. } = sizes;
    let dt_rank = (n_embd / 16).max(64);
    let input = Linear::plain(layer, "ssm_in", [n_embd, 2 * d_inner])?;
    let convolution = CausalConv::load(layer, "ssm_conv1d", [d_conv, d_inner], Bias::Unusual)?;
    let select = Linear::plain(layer, "ssm_x", [d_inner, 2 * d_state + dt_rank])?;
    let norms = [norm.load(layer, "ssm_b_norm", d_state)?, norm.load(layer, "ssm_c_norm", d_state)?];
    let dt_proj =
        (norm.load(layer, "ssm_dt_norm", dt_rank)?, Linear::load(layer, "ssm_dt", [dt_rank, n_head], Bias::Required)?);
    let scan = SelectiveScan::load(layer, sizes, [[n_head, 1]; 2])?;
    let output = Linear::plain(layer, "ssm_out", [d_inner, n_embd])?;
    Ok(step(move |builder, x| {
        let by_head = input.forward(builder, x).unflatten(0, 2 * (d_inner / n_head));
        let [gate, x] = by_head.split([d_inner / n_head; 2]).map(Tensor::flatten_rows);
        let x = convolution.forward(builder, x).unary(Unary::SILU);
        let [b, c, dt] = select.forward(builder, x).split([d_state, d_state, dt_rank]);
        let y = scan.apply(
            builder,
            x,
            dt_proj.forward(builder, dt),
            [norms[0].forward(builder, b), norms[1].forward(builder, c)],
        );
        output.forward(builder, gate.glu(y, Glu::SWIGLU))
    }))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let mixer = if is_attention_layer(layer) {
            let spec = AttentionSpec { fused: true, bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
            let scale = Some((spec.head_dim_v as f32).sqrt().recip());
            AttentionSpec { norm: Some((norm, QkNorm::EachHead)), scale, ..spec }.load(layer)?.boxed()
        } else {
            plamo_scan(layer, norm)?.boxed()
        };
        Layer::sandwich(layer, norm, mixer, FeedForward::fused_swiglu(layer)?)
    })?
    .boxed()
}
