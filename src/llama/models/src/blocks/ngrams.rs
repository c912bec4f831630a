//! Embeddings of the last few tokens together, found by hashing them.

use std::sync::Arc;

use anyhow::{Result, ensure};
use ggml_client::{Tensor, Unary};

use crate::{BatchToken, GraphBuilder, InputSource, Scope, Site, Weight};

/// One layer's heads. Each hashes a run of some length into its own part of a table that all layers share.
#[derive(Clone)]
pub struct NGrams {
    /// One for each token of the longest run.
    multipliers: Arc<[u64]>,
    /// The first row and the number of rows of each head, for runs of two tokens first.
    heads: Arc<[(u64, u64)]>,
    table: Weight,
    pub width: usize,
    index: usize,
}

impl NGrams {
    /// `None` unless the file lists the layer.
    pub fn load(layer: &Scope<'_>) -> Result<Option<Self>> {
        let (keys, listed) = (layer.keys, layer.keys.list::<usize>("ple.layers")?.unwrap_or_default());
        let Some(index) = listed.iter().position(|&it| it == layer.index()) else { return Ok(None) };
        let (len, size) = (layer.size("ple.ngram_size")?, layer.size("embedding_length_per_layer_input")?);
        let n_heads = (len - 1) * layer.size("ple.heads_per_ngram")?;
        let multipliers: Vec<u64> = keys.required_list("ple.layer_multipliers")?;
        let [starts, counts] = ["ple.head_offsets", "ple.head_vocab_sizes"].map(|key| keys.required_list::<u64>(key));
        let heads: Vec<(u64, u64)> = starts?.into_iter().zip(counts?).take(listed.len() * n_heads).collect();
        let n_rows = heads.iter().map(|&(start, count)| start.saturating_add(count)).max().unwrap_or(0);
        let complete = n_heads > 0 && multipliers.len() >= listed.len() * len && heads.len() == listed.len() * n_heads;
        let in_range = heads.iter().all(|&(_, count)| count > 0) && i32::try_from(n_rows).is_ok();
        ensure!(complete && in_range, "the keys under 'ple' do not fit together");

        let (model, name) = (layer.shared().at(Site::Input), "per_layer_token_embd.weight");
        let table = model.weight(name, [size, model.shape(name).map_or(0, |shape| shape[1]).max(n_rows as usize)])?;
        model.read_lazily(table);
        model.require_past_tokens();
        let (multipliers, heads) =
            (multipliers[index * len..][..len].into(), heads[index * n_heads..][..n_heads].into());
        Ok(Some(Self { multipliers, heads, table, width: n_heads * size, index }))
    }

    /// `[width, entries]`. `spell` fills in the numbers that stand for an entry's token and those before it.
    pub fn look_up<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        spell: impl Fn(&InputSource<'_>, &BatchToken, &mut [u64]) + Send + 'static,
    ) -> Tensor<'g> {
        let Self { multipliers, heads, .. } = self.clone();
        let rows =
            pass.input(format_args!("inp_ngrams_{}", self.index), [heads.len() * pass.n_tokens()], move |step, out| {
                let (mut tokens, per_len) = (vec![0; multipliers.len()], heads.len() / (multipliers.len() - 1));
                for (entry, rows) in step.ubatch.tokens.iter().zip(out.chunks_exact_mut(heads.len())) {
                    spell(step, entry, &mut tokens);
                    for (head, (row, &(start, count))) in rows.iter_mut().zip(heads.iter()).enumerate() {
                        let terms = tokens.iter().zip(multipliers.iter()).take(head / per_len + 2);
                        *row = (start
                            + terms.fold(0, |hash, (&token, &factor)| hash ^ token.wrapping_mul(factor)) % count)
                            as i32;
                    }
                }
            });
        pass.weight(self.table).get_rows(rows).reshape([self.width, pass.n_tokens()])
    }
}

/// From the products of keys and queries, `[width, streams, entries]`, to how much each stream takes in.
pub fn signed_root_gate(products: Tensor<'_>) -> Tensor<'_> {
    let scores = products.sum_rows() * (products.dim(0) as f32).sqrt().recip();
    (scores.unary(Unary::ABS).clamp(1e-6, f32::INFINITY).sqrt() * scores.unary(Unary::SGN)).unary(Unary::SIGMOID)
}
