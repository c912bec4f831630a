//! Choosing each tensor's type, from the ftype and the user's overrides.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};
use ggml_abi::ggml_type as T;
use regress::Regex;

use crate::exempt::is_exempt;
use crate::rules::{Category, LayerIndex, Rules};
use crate::{Ftype, Model};

/// A tensor, as far as the choice of its type goes.
#[derive(Clone)]
pub struct Shape {
    pub name: String,
    /// The type that it keeps if it is not quantized.
    pub ty: T,
    pub ne: [usize; 4],
}

/// A type for the tensors whose names contain a match.
#[derive(Clone)]
pub struct Override {
    pattern: Regex,
    ty: T,
}

impl Override {
    pub fn new(pattern: &str, ty: T) -> Result<Self> {
        let pattern = Regex::new(pattern).with_context(|| format!("'{pattern}' is no regular expression"))?;
        Ok(Self { pattern, ty })
    }
}

#[derive(Clone)]
pub struct Recipe {
    /// `None` leaves every tensor as it is.
    pub ftype: Option<Ftype>,
    /// Give every matrix the ftype's default type.
    pub is_pure: bool,
    pub keeps_output: bool,
    pub output_tensor_type: Option<T>,
    pub token_embedding_type: Option<T>,
    /// The first that matches counts.
    pub overrides: Vec<Override>,
}

/// The number in `blk.N.`, and where it is written.
pub fn layer_in(name: &str) -> Option<(usize, Range<usize>)> {
    let start = name.find("blk.")? + "blk.".len();
    let (digits, _) = name[start..].split_once('.')?;
    Some((digits.parse().ok()?, start..start + digits.len()))
}

/// `ty`, or if its block size does not divide the row, the nearest type whose does.
fn fallback_type(ty: T, row_len: usize) -> T {
    let smaller_blocks = match ty {
        T::IQ1_S | T::IQ1_M | T::IQ2_XXS | T::IQ2_XS | T::IQ2_S | T::IQ3_XXS | T::IQ3_S | T::IQ4_XS => T::IQ4_NL,
        T::Q1_0 | T::Q2_0 | T::Q2_K | T::Q3_K | T::TQ1_0 | T::TQ2_0 | T::NVFP4 => T::Q4_0,
        T::Q4_K => T::Q5_0,
        T::Q5_K => T::Q5_1,
        T::Q6_K => T::Q8_0,
        _ => T::F16,
    };
    [ty, smaller_blocks].into_iter().find(|ty| row_len.is_multiple_of(ty.block_len())).unwrap_or(T::F16)
}

impl Recipe {
    pub fn new(ftype: Option<Ftype>) -> Self {
        Self {
            ftype,
            is_pure: false,
            keeps_output: false,
            output_tensor_type: None,
            token_embedding_type: None,
            overrides: Vec::new(),
        }
    }

    pub fn may_quantize(&self, model: &Model, tensor: &Shape) -> bool {
        let is_kept = self.ftype.is_none() || self.keeps_output && Category::of(&tensor.name) == Category::Output;
        !is_kept && tensor.ne[1..] != [1; 3] && !is_exempt(&model.architecture, &tensor.name)
    }

    /// The type that the user asked for.
    fn requested_type(&self, ftype: Ftype, name: &str, category: Category) -> Option<T> {
        let by_pattern = if ftype.default_type().is_quantized() {
            self.overrides.iter().find(|it| it.pattern.find(name).is_some()).map(|it| it.ty)
        } else {
            None
        };
        match category {
            Category::Output => self.output_tensor_type.or(by_pattern),
            Category::TokenEmbd if name == "token_embd.weight" => self.token_embedding_type.or(by_pattern),
            Category::TokenEmbd => by_pattern.or(self.token_embedding_type),
            _ => by_pattern,
        }
    }

    /// A type for each tensor. The tensors of one category must come in the order of their layers.
    pub fn choose(&self, model: &Model, tensors: &[Shape], has_imatrix: bool) -> Vec<T> {
        let count = |category| tensors.iter().filter(|tensor| Category::of(&tensor.name) == category).count();
        let n_values = count(Category::AttnV);
        let is_tied = count(Category::Output) == 0;
        let mut n_seen = HashMap::new();
        let mut n_fallbacks = 0;
        let choose = |tensor: &Shape| {
            let ftype = match self.ftype {
                Some(ftype) if self.may_quantize(model, tensor) => ftype,
                _ => return tensor.ty,
            };
            let name = &tensor.name;
            let category = Category::of(&tensor.name);
            let rules = Rules { ftype, model, has_imatrix };
            let wanted = self.requested_type(ftype, name, category).unwrap_or_else(|| {
                if self.is_pure || !ftype.default_type().is_quantized() {
                    return ftype.default_type();
                }
                let seen: &mut usize = n_seen.entry(category).or_default();
                let mut layer_index = LayerIndex { index: std::mem::replace(seen, *seen + 1), count: model.n_layer };
                if category == Category::AttnV {
                    layer_index.count = n_values;
                } else if model.n_expert > 1 && !rules.is_under_three_bits() {
                    // A layer with experts may have several matrices of one category.
                    layer_index.index = layer_in(name).map_or(layer_index.index, |(layer, _)| layer);
                }
                match category {
                    Category::TokenEmbd if is_tied => self
                        .output_tensor_type
                        .unwrap_or_else(|| rules.choose(name, Category::Output, tensor.ne[0], layer_index)),
                    _ => rules.choose(name, category, tensor.ne[0], layer_index),
                }
            });
            let ty = fallback_type(wanted, tensor.ne[0]);
            n_fallbacks += usize::from(ty != wanted);
            ty
        };
        let types = tensors.iter().map(choose).collect();
        if n_fallbacks > 0 {
            log::warn!("{n_fallbacks} tensors have rows that do not fit their type's blocks, and get a larger type");
        }
        types
    }
}
