//! One row of the registry.

use std::ffi::CStr;

use anyhow::Result;

use crate::{ArchTraits, Assembled, Hparams, Scope, Source};

type Build = fn(&Scope<'_>) -> Assembled;
type AdjustHparams = fn(&Source<'_>, &mut Hparams) -> Result<()>;

/// All that is fixed about an architecture. See [`ArchTraits`] for what the methods set.
pub struct Row {
    /// As in `general.architecture`.
    pub name: &'static CStr,
    pub build: Option<Build>,
    /// For the few architectures in which the usual keys mean something else.
    pub adjust_hparams: Option<AdjustHparams>,
    pub traits: ArchTraits,
}

impl Row {
    pub const fn new(name: &'static CStr, build: Build) -> Self {
        Self { build: Some(build), ..Self::unsupported(name) }
    }

    /// A name that llama.cpp has a number for, and does not load as a model either.
    pub const fn unsupported(name: &'static CStr) -> Self {
        Self { name, build: None, adjust_hparams: None, traits: ArchTraits::DECODER }
    }

    pub const fn adjust_hparams(self, adjust: AdjustHparams) -> Self {
        Self { adjust_hparams: Some(adjust), ..self }
    }

    pub const fn with_encoder(mut self) -> Self {
        self.traits.has_encoder = true;
        self
    }

    pub const fn encoder_only(mut self) -> Self {
        self.traits.has_encoder = true;
        self.traits.has_decoder = false;
        self
    }

    pub const fn diffusion(mut self) -> Self {
        self.traits.is_diffusion = true;
        self.traits.is_bidirectional = true;
        self
    }

    pub const fn bidirectional(mut self) -> Self {
        self.traits.is_bidirectional = true;
        self
    }

    pub const fn mtp(mut self) -> Self {
        self.traits.supports_mtp = true;
        self
    }

    pub const fn rollback(mut self) -> Self {
        self.traits.supports_rollback = true;
        self
    }

    pub const fn folding(mut self) -> Self {
        self.traits.supports_folding = true;
        self
    }

    pub const fn no_mixed_batch(mut self) -> Self {
        self.traits.supports_mixed_batch = false;
        self
    }

    pub const fn no_flash_attn(mut self) -> Self {
        self.traits.supports_flash_attn = false;
        self
    }

    pub const fn overflows_f16(mut self) -> Self {
        self.traits.overflows_f16 = true;
        self
    }
}
