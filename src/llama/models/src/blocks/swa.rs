//! Sliding-window attention (SWA): which layers have it.

use anyhow::Result;

use super::{AttentionSpec, NormKind, RopeMode, SwaRope};
use crate::{Scope, Swa};

const SIZE: &str = "attention.sliding_window";
const PATTERN: &str = "attention.sliding_window_pattern";

pub struct SwaPattern(Vec<Option<Swa>>);

impl SwaPattern {
    /// The size that the file gives, or `default`. A size of 0 stands for no window.
    pub fn size(model: &Scope<'_>, default: usize) -> Result<Option<usize>> {
        Ok(Some(model.keys.or(SIZE, default)?).filter(|&size| size > 0))
    }

    /// Sliding windows of the file's size, in all but the last of each `period` layers.
    pub fn sliding(model: &Scope<'_>, period: usize) -> Result<Self> {
        Self::new(model, Self::size(model, 0)?.map(Swa::Sliding), period, false)
    }

    /// Of each `period` layers, the first or the last has full attention. A file may have another period, or list the
    /// layers.
    pub fn new(model: &Scope<'_>, swa: Option<Swa>, period: usize, first_sees_all: bool) -> Result<Self> {
        model.set_swa(swa);
        let is_swa: Vec<bool> = match model.keys.list(PATTERN)? {
            Some(listed) => listed,
            None => {
                let period = model.keys.or(PATTERN, period)?;
                let sees_all =
                    |layer: usize| period > 0 && (layer + usize::from(!first_sees_all)).is_multiple_of(period);
                (0..model.hparams.n_layer).map(|layer| !sees_all(layer)).collect()
            }
        };
        Ok(Self(is_swa.into_iter().map(|is_swa| if is_swa { swa } else { None }).collect()))
    }

    pub fn at(&self, layer: &Scope<'_>) -> Option<Swa> {
        self.0.get(layer.index()).copied().flatten()
    }
}

/// Attention with QK-norm, and SWA if the pattern gives this layer that.
pub fn qk_norm_attention(layer: &Scope<'_>, swa_pattern: &SwaPattern, style: SwaRope) -> Result<AttentionSpec> {
    AttentionSpec::rotary(layer, RopeMode::Neox)?.normed(NormKind::rms(layer)?).with_swa(
        layer,
        swa_pattern.at(layer),
        style,
    )
}
