//! Which matrices each mix gives more or fewer bits. The choices are llama.cpp's, so that a name means the same file.

use ggml_abi::ggml_type as T;
use ggml_gguf::{Header, Value};

use crate::Mix::{self, *};

/// What the rules need to know of a model.
#[derive(Clone, Default)]
pub struct Model {
    pub architecture: String,
    pub n_layers: usize,
    pub n_experts: usize,
    /// How many query heads share a key and value head.
    pub group_size: usize,
}

impl Model {
    pub fn from_header(header: &Header) -> Self {
        let architecture = header.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
        let count = |key: &str| {
            let value = header.get(format!("{architecture}.{key}"))?;
            value.as_array().map_or_else(|| value.to_integer::<u32>(), |by_layer| by_layer.get(0)?.to_integer())
        };
        let n_heads = count("attention.head_count").unwrap_or(0);
        let group_size = n_heads.checked_div(count("attention.head_count_kv").unwrap_or(n_heads));
        let [n_layers, n_experts, group_size] =
            [count("block_count"), count("expert_count"), group_size].map(|count| count.unwrap_or(0) as usize);
        Self { architecture: architecture.into(), n_layers, n_experts, group_size }
    }

    /// Its values are so small a part of it that more bits for them cost nothing.
    fn is_70b(&self) -> bool {
        match (self.architecture.as_str(), self.n_layers) {
            ("llama", 80) => self.group_size > 1 && self.n_experts != 8,
            ("qwen2" | "deci" | "olmo", 80) | ("jais2", 68) => true,
            _ => false,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Output,
    Embedding,
    Query,
    Key,
    /// Alone, or fused with others.
    Value,
    AttentionOutput,
    Up,
    Gate,
    Down,
    Other,
}

impl Role {
    pub fn of(name: &str) -> Self {
        const MARKS: &[(&str, Role)] = &[
            ("attn_qkv.weight", Role::Value),
            ("attn_qkv_gate.weight", Role::Value),
            ("attn_kv_b.weight", Role::Value),
            ("attn_v.weight", Role::Value),
            ("attn_k.weight", Role::Key),
            ("attn_q.weight", Role::Query),
            ("attn_output.weight", Role::AttentionOutput),
            ("ffn_up", Role::Up),
            ("ffn_gate", Role::Gate),
            ("ffn_down", Role::Down),
        ];
        match name {
            "output.weight" => Self::Output,
            "token_embd.weight" | "per_layer_token_embd.weight" => Self::Embedding,
            _ => MARKS.iter().find(|(mark, _)| name.contains(mark)).map_or(Self::Other, |&(_, role)| role),
        }
    }
}

/// One of `count` matrices with the same role.
#[derive(Clone, Copy)]
pub struct Place {
    pub index: usize,
    pub count: usize,
}

impl Place {
    fn is_in_first(self, fraction: usize) -> bool {
        self.index < self.count / fraction
    }

    fn is_outer(self) -> bool {
        self.is_in_first(8) || self.index >= 7 * self.count / 8
    }

    /// The outer eighths, and every third between them.
    fn is_favoured(self) -> bool {
        self.is_outer() || (self.index - self.count / 8) % 3 == 2
    }
}

pub struct Rules<'a> {
    pub mix: Mix,
    pub model: &'a Model,
    pub has_importance: bool,
}

impl Rules<'_> {
    pub fn is_under_three_bits(&self) -> bool {
        matches!(self.mix, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ2_M)
    }

    fn is_falcon(&self) -> bool {
        self.model.architecture == "falcon"
    }

    /// As in Mixtral, where attention is a small part of the whole.
    fn has_eight_experts(&self) -> bool {
        self.model.n_experts == 8
    }

    pub fn choose(&self, name: &str, role: Role, row_len: usize, place: Place) -> T {
        let is_fragile = match self.model.architecture.as_str() {
            "glm5-next" => ["attn_q_a", "attn_q_b", "nextn.eh_proj"].iter().any(|part| name.contains(part)),
            "muse-spark" => name.contains("ffn_latent") || name.contains("attn_gate.weight"),
            _ => false,
        };
        let special = match role {
            _ if is_fragile => Some(T::Q8_0),
            Role::Output => Some(self.output(row_len)),
            _ if self.mix == MXFP4_MOE => (!name.contains("_exps.") && !name.contains("_chexps.")).then_some(T::Q8_0),
            Role::Embedding => self.embedding(),
            _ if self.is_under_three_bits() => self.under_three_bits(role, place),
            Role::Key | Role::Value if self.has_eight_experts() => Some(T::Q8_0),
            Role::Value => Some(self.value(place)),
            Role::Key | Role::Query if self.mix == IQ3_XS => Some(T::IQ3_XXS),
            Role::Key | Role::Query if self.mix == IQ3_XXS => Some(T::IQ2_S),
            Role::AttentionOutput => self.attention_output(),
            Role::Down => self.down(place),
            Role::Up | Role::Gate if self.mix == IQ3_XS && !place.is_outer() => Some(T::IQ3_XXS),
            _ => None,
        };
        special.unwrap_or(self.mix.main_type())
    }

    fn output(&self, row_len: usize) -> T {
        match self.mix {
            Q8_0 | MXFP4_MOE => T::Q8_0,
            mix if self.is_falcon() || !row_len.is_multiple_of(mix.main_type().block_len()) => T::Q8_0,
            mix if mix == IQ3_XXS || self.is_under_three_bits() => T::Q5_K,
            _ => T::Q6_K,
        }
    }

    fn embedding(&self) -> Option<T> {
        match self.mix {
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS => Some(T::Q2_K),
            IQ2_S | IQ2_M | IQ3_XXS => Some(T::IQ3_S),
            TQ1_0 | TQ2_0 | Q2_0 => Some(T::Q4_K),
            _ => None,
        }
    }

    fn under_three_bits(&self, role: Role, place: Place) -> Option<T> {
        let step_up = if matches!(self.mix, IQ2_S | IQ2_M) { T::IQ3_S } else { T::Q2_K };
        Some(match (role, self.mix) {
            (Role::Value, _) if self.model.group_size >= 4 || self.model.n_experts >= 4 => T::Q4_K,
            (Role::Value, _) => step_up,
            (Role::Key, _) if self.has_eight_experts() => T::Q4_K,
            (Role::Down, _) if place.is_in_first(8) => step_up,
            (Role::AttentionOutput, _) if self.has_eight_experts() => T::Q5_K,
            (Role::AttentionOutput, IQ1_S | IQ1_M) => T::IQ2_XXS,
            (Role::AttentionOutput, IQ2_S | IQ2_M) => T::IQ3_S,
            _ => return None,
        })
    }

    fn value(&self, place: Place) -> T {
        let is_shared = self.model.group_size >= 4;
        let ty = match self.mix {
            Q2_K | Q2_K_S | IQ3_XXS | IQ3_XS | IQ3_S if is_shared => T::Q4_K,
            IQ4_NL | IQ4_XS if is_shared => T::Q5_K,
            Q2_K => T::Q3_K,
            IQ3_XXS if !self.has_importance => T::IQ3_S,
            Q3_K_M if place.index < 2 => T::Q5_K,
            Q3_K_M | IQ3_M => T::Q4_K,
            Q3_K_L => T::Q5_K,
            Q4_K_S if place.index < 4 => T::Q5_K,
            Q4_K_M | Q5_K_M if place.is_favoured() => T::Q6_K,
            mix => mix.main_type(),
        };
        if self.model.is_70b() && matches!(ty, T::Q3_K | T::Q4_K) { T::Q5_K } else { ty }
    }

    fn attention_output(&self) -> Option<T> {
        match self.mix {
            mix if self.is_falcon() => (mix == Q3_K_L).then_some(T::Q4_K),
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

    fn down(&self, place: Place) -> Option<T> {
        let (is_early, is_falcon) = (place.is_in_first(8), self.is_falcon());
        Some(match self.mix {
            Q2_K => T::Q3_K,
            Q2_K_S | IQ3_M if is_early => T::Q4_K,
            IQ3_M if self.has_eight_experts() && place.is_favoured() => T::Q4_K,
            IQ3_XXS if !self.has_importance && is_early => T::Q4_K,
            IQ3_XXS if !self.has_importance => T::Q3_K,
            Q3_K_M if place.is_in_first(16) => T::Q5_K,
            Q3_K_M if !is_falcon || place.is_favoured() => T::Q4_K,
            Q3_K_L if is_falcon => T::Q4_K,
            Q3_K_L => T::Q5_K,
            Q4_K_S if is_early && !is_falcon => T::Q5_K,
            Q4_K_M if is_falcon && place.is_favoured() && !place.is_in_first(16) => T::Q5_K,
            Q4_K_M | Q5_K_M if place.is_favoured() => T::Q6_K,
            IQ4_NL | IQ4_XS if is_early && !self.has_importance => T::Q5_K,
            Q4_0 if is_early && self.has_importance => T::Q4_1,
            Q5_0 if is_early && self.has_importance => T::Q5_1,
            _ => return None,
        })
    }
}
