//! Mamba and Mamba-2, which have no attention.

use crate::architectures::prelude::*;

fn ssm_decoder(model: &Scope<'_>, mixer: impl Fn(&Scope<'_>, NormKind) -> Result<Box<dyn Block>>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Ok(Residual::pre_norm(norm.named(layer, "attn_norm")?, mixer(layer, norm)?))
    })?
    .boxed()
}

pub fn build(model: &Scope<'_>) -> Assembled {
    ssm_decoder(model, |layer, norm| Ok(Mamba::load(layer, norm, false)?.boxed()))
}

pub fn build_v2(model: &Scope<'_>) -> Assembled {
    ssm_decoder(model, |layer, norm| Ok(Mamba2::load(layer, norm)?.boxed()))
}
