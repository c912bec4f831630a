//! Which tensors each ftype gives more or fewer bits. The choices are llama.cpp's, so that a name means the same file.

use ggml_abi::ggml_type as T;
use ggml_gguf::{Header, Value};

use crate::Ftype::{self, *};

/// What the rules need to know of a model.
#[derive(Clone, Default)]
pub struct Model {
    pub architecture: String,
    pub n_layer: usize,
    pub n_expert: usize,
    /// The GQA ratio: n_head / n_head_kv.
    pub n_gqa: usize,
}

impl Model {
    pub fn from_header(header: &Header) -> Self {
        let architecture = header.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
        let count = |key: &str| {
            let value = header.get(format!("{architecture}.{key}"))?;
            value.as_array().map_or_else(|| value.to_integer::<u32>(), |by_layer| by_layer.get(0)?.to_integer())
        };
        let n_head = count("attention.head_count").unwrap_or(0);
        let n_gqa = n_head.checked_div(count("attention.head_count_kv").unwrap_or(n_head));
        let [n_layer, n_expert, n_gqa] =
            [count("block_count"), count("expert_count"), n_gqa].map(|count| count.unwrap_or(0) as usize);
        Self { architecture: architecture.into(), n_layer, n_expert, n_gqa }
    }

    /// With GQA, attn_v is so small a part of a 70B model that more bits for it cost nothing.
    fn is_70b(&self) -> bool {
        match (self.architecture.as_str(), self.n_layer) {
            ("llama", 80) => self.n_gqa > 1 && self.n_expert != 8,
            ("qwen2" | "deci" | "olmo", 80) | ("jais2", 68) => true,
            _ => false,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Category {
    Output,
    TokenEmbd,
    AttnQ,
    AttnK,
    /// Alone, or fused with others.
    AttnV,
    AttnOutput,
    FfnUp,
    FfnGate,
    FfnDown,
    Other,
}

impl Category {
    pub fn of(name: &str) -> Self {
        const NAME_PARTS: &[(&str, Category)] = &[
            ("attn_qkv.weight", Category::AttnV),
            ("attn_qkv_gate.weight", Category::AttnV),
            ("attn_kv_b.weight", Category::AttnV),
            ("attn_v.weight", Category::AttnV),
            ("attn_k.weight", Category::AttnK),
            ("attn_q.weight", Category::AttnQ),
            ("attn_output.weight", Category::AttnOutput),
            ("ffn_up", Category::FfnUp),
            ("ffn_gate", Category::FfnGate),
            ("ffn_down", Category::FfnDown),
        ];
        match name {
            "output.weight" => Self::Output,
            "token_embd.weight" | "per_layer_token_embd.weight" => Self::TokenEmbd,
            _ => NAME_PARTS.iter().find(|(part, _)| name.contains(part)).map_or(Self::Other, |&(_, category)| category),
        }
    }
}

/// The position of a tensor among the `count` of its category, in layer order.
#[derive(Clone, Copy)]
pub struct LayerIndex {
    pub index: usize,
    pub count: usize,
}

impl LayerIndex {
    fn is_in_first(self, fraction: usize) -> bool {
        self.index < self.count / fraction
    }

    fn is_outer(self) -> bool {
        self.is_in_first(8) || self.index >= 7 * self.count / 8
    }

    /// The first and last eighth of the layers, and every third layer between them.
    fn uses_more_bits(self) -> bool {
        self.is_outer() || (self.index - self.count / 8) % 3 == 2
    }
}

pub struct Rules<'a> {
    pub ftype: Ftype,
    pub model: &'a Model,
    pub has_imatrix: bool,
}

impl Rules<'_> {
    pub fn is_under_three_bits(&self) -> bool {
        matches!(self.ftype, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ2_M)
    }

    fn is_falcon(&self) -> bool {
        self.model.architecture == "falcon"
    }

    /// As in Mixtral, where attention is a small part of the whole.
    fn has_eight_experts(&self) -> bool {
        self.model.n_expert == 8
    }

    pub fn choose(&self, name: &str, category: Category, row_len: usize, layer_index: LayerIndex) -> T {
        let is_sensitive = match self.model.architecture.as_str() {
            "glm5-next" => ["attn_q_a", "attn_q_b", "nextn.eh_proj"].iter().any(|part| name.contains(part)),
            "muse-spark" => name.contains("ffn_latent") || name.contains("attn_gate.weight"),
            _ => false,
        };
        let special = match category {
            _ if is_sensitive => Some(T::Q8_0),
            Category::Output => Some(self.output(row_len)),
            _ if self.ftype == MXFP4_MOE => (!name.contains("_exps.") && !name.contains("_chexps.")).then_some(T::Q8_0),
            Category::TokenEmbd => self.token_embd(),
            _ if self.is_under_three_bits() => self.under_three_bits(category, layer_index),
            Category::AttnK | Category::AttnV if self.has_eight_experts() => Some(T::Q8_0),
            Category::AttnV => Some(self.attn_v(layer_index)),
            Category::AttnK | Category::AttnQ if self.ftype == IQ3_XS => Some(T::IQ3_XXS),
            Category::AttnK | Category::AttnQ if self.ftype == IQ3_XXS => Some(T::IQ2_S),
            Category::AttnOutput => self.attn_output(),
            Category::FfnDown => self.ffn_down(layer_index),
            Category::FfnUp | Category::FfnGate if self.ftype == IQ3_XS && !layer_index.is_outer() => Some(T::IQ3_XXS),
            _ => None,
        };
        special.unwrap_or(self.ftype.default_type())
    }

    fn output(&self, row_len: usize) -> T {
        match self.ftype {
            Q8_0 | MXFP4_MOE => T::Q8_0,
            ftype if self.is_falcon() || !row_len.is_multiple_of(ftype.default_type().block_len()) => T::Q8_0,
            ftype if ftype == IQ3_XXS || self.is_under_three_bits() => T::Q5_K,
            _ => T::Q6_K,
        }
    }

    fn token_embd(&self) -> Option<T> {
        match self.ftype {
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS => Some(T::Q2_K),
            IQ2_S | IQ2_M | IQ3_XXS => Some(T::IQ3_S),
            TQ1_0 | TQ2_0 | Q2_0 => Some(T::Q4_K),
            _ => None,
        }
    }

    fn under_three_bits(&self, category: Category, layer_index: LayerIndex) -> Option<T> {
        let step_up = if matches!(self.ftype, IQ2_S | IQ2_M) { T::IQ3_S } else { T::Q2_K };
        Some(match (category, self.ftype) {
            (Category::AttnV, _) if self.model.n_gqa >= 4 || self.model.n_expert >= 4 => T::Q4_K,
            (Category::AttnV, _) => step_up,
            (Category::AttnK, _) if self.has_eight_experts() => T::Q4_K,
            (Category::FfnDown, _) if layer_index.is_in_first(8) => step_up,
            (Category::AttnOutput, _) if self.has_eight_experts() => T::Q5_K,
            (Category::AttnOutput, IQ1_S | IQ1_M) => T::IQ2_XXS,
            (Category::AttnOutput, IQ2_S | IQ2_M) => T::IQ3_S,
            _ => return None,
        })
    }

    fn attn_v(&self, layer_index: LayerIndex) -> T {
        let has_gqa = self.model.n_gqa >= 4;
        let ty = match self.ftype {
            Q2_K | Q2_K_S | IQ3_XXS | IQ3_XS | IQ3_S if has_gqa => T::Q4_K,
            IQ4_NL | IQ4_XS if has_gqa => T::Q5_K,
            Q2_K => T::Q3_K,
            IQ3_XXS if !self.has_imatrix => T::IQ3_S,
            Q3_K_M if layer_index.index < 2 => T::Q5_K,
            Q3_K_M | IQ3_M => T::Q4_K,
            Q3_K_L => T::Q5_K,
            Q4_K_S if layer_index.index < 4 => T::Q5_K,
            Q4_K_M | Q5_K_M if layer_index.uses_more_bits() => T::Q6_K,
            ftype => ftype.default_type(),
        };
        if self.model.is_70b() && matches!(ty, T::Q3_K | T::Q4_K) { T::Q5_K } else { ty }
    }

    fn attn_output(&self) -> Option<T> {
        match self.ftype {
            ftype if self.is_falcon() => (ftype == Q3_K_L).then_some(T::Q4_K),
            Q3_K_L => (!self.has_eight_experts()).then_some(T::Q5_K),
            Q2_K | Q3_K_S | Q3_K_M | Q4_K_S | Q4_K_M | IQ3_XXS | IQ3_XS | IQ3_S | IQ3_M | IQ4_NL | IQ4_XS
                if self.has_eight_experts() =>
            {
                Some(T::Q5_K)
            }
            Q2_K => Some(T::Q3_K),
            IQ3_XXS => Some(T::IQ3_S),
            Q3_K_M | IQ3_M => Some(T::Q4_K),
            _ => None,
        }
    }

    fn ffn_down(&self, layer_index: LayerIndex) -> Option<T> {
        let is_early = layer_index.is_in_first(8);
        let is_falcon = self.is_falcon();
        Some(match self.ftype {
            Q2_K => T::Q3_K,
            Q2_K_S | IQ3_M if is_early => T::Q4_K,
            IQ3_M if self.has_eight_experts() && layer_index.uses_more_bits() => T::Q4_K,
            IQ3_XXS if !self.has_imatrix && is_early => T::Q4_K,
            IQ3_XXS if !self.has_imatrix => T::Q3_K,
            Q3_K_M if layer_index.is_in_first(16) => T::Q5_K,
            Q3_K_M if !is_falcon || layer_index.uses_more_bits() => T::Q4_K,
            Q3_K_L if is_falcon => T::Q4_K,
            Q3_K_L => T::Q5_K,
            Q4_K_S if is_early && !is_falcon => T::Q5_K,
            Q4_K_M if is_falcon && layer_index.uses_more_bits() && !layer_index.is_in_first(16) => T::Q5_K,
            Q4_K_M | Q5_K_M if layer_index.uses_more_bits() => T::Q6_K,
            IQ4_NL | IQ4_XS if is_early && !self.has_imatrix => T::Q5_K,
            Q4_0 if is_early && self.has_imatrix => T::Q4_1,
            Q5_0 if is_early && self.has_imatrix => T::Q5_1,
            _ => return None,
        })
    }
}
