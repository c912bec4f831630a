//! Which layers have a window.

use anyhow::Result;

use crate::{Scope, Swa};

const SIZE: &str = "attention.sliding_window";
const PATTERN: &str = "attention.sliding_window_pattern";

pub struct Windows(Vec<Option<Swa>>);

impl Windows {
    /// The size that the file gives, or `default`. A size of 0 stands for no window.
    pub fn size(model: &Scope<'_>, default: usize) -> Result<Option<usize>> {
        Ok(Some(model.keys.or(SIZE, default)?).filter(|&size| size > 0))
    }

    /// Sliding windows of the file's size, in all but the last of each `period` layers.
    pub fn sliding(model: &Scope<'_>, period: usize) -> Result<Self> {
        Self::new(model, Self::size(model, 0)?.map(Swa::Sliding), period, false)
    }

    /// Of each `period` layers, the first or the last sees all. A file may have another period, or list the layers.
    pub fn new(model: &Scope<'_>, window: Option<Swa>, period: usize, first_sees_all: bool) -> Result<Self> {
        model.set_swa(window);
        let windowed: Vec<bool> = match model.keys.list(PATTERN)? {
            Some(listed) => listed,
            None => {
                let period = model.keys.or(PATTERN, period)?;
                let sees_all =
                    |layer: usize| period > 0 && (layer + usize::from(!first_sees_all)).is_multiple_of(period);
                (0..model.hparams.n_layer).map(|layer| !sees_all(layer)).collect()
            }
        };
        Ok(Self(windowed.into_iter().map(|windowed| window.filter(|_| windowed)).collect()))
    }

    pub fn at(&self, layer: &Scope<'_>) -> Option<Swa> {
        self.0.get(layer.index()).copied().flatten()
    }
}
