//! N-gram embeddings, which are found by hashing the last few tokens.

use std::sync::Arc;

use anyhow::{Result, ensure};
use ggml_client::{Tensor, Unary};

use crate::{BatchToken, GraphBuilder, InputSource, Scope, Site, Weight};

/// A head's rows of the table.
#[derive(Clone, Copy)]
struct HashHead {
    start: u64,
    count: u64,
}

/// One layer's hash heads. Each hashes n-grams of one length into its own part of a table that all layers share.
#[derive(Clone)]
pub struct NGrams {
    /// One for each token of the longest n-gram.
    multipliers: Arc<[u64]>,
    /// Those for bigrams come first.
    hash_heads: Arc<[HashHead]>,
    table: Weight,
    pub n_embd: usize,
    index: usize,
}

impl NGrams {
    /// `None` unless the file lists the layer.
    pub fn load(layer: &Scope<'_>) -> Result<Option<Self>> {
        let keys = layer.keys;
        let listed = layer.keys.list::<usize>("ple.layers")?.unwrap_or_default();
        let Some(index) = listed.iter().position(|&it| it == layer.index()) else { return Ok(None) };
        let len = layer.size("ple.ngram_size")?;
        let size = layer.size("embedding_length_per_layer_input")?;
        let n_heads = (len - 1) * layer.size("ple.heads_per_ngram")?;
        let multipliers: Vec<u64> = keys.required_list("ple.layer_multipliers")?;
        let [starts, counts] = ["ple.head_offsets", "ple.head_vocab_sizes"].map(|key| keys.required_list::<u64>(key));
        let hash_heads: Vec<HashHead> = starts?
            .into_iter()
            .zip(counts?)
            .map(|(start, count)| HashHead { start, count })
            .take(listed.len() * n_heads)
            .collect();
        let n_rows = hash_heads.iter().map(|head| head.start.saturating_add(head.count)).max().unwrap_or(0);
        let complete =
            n_heads > 0 && multipliers.len() >= listed.len() * len && hash_heads.len() == listed.len() * n_heads;
        let in_range = hash_heads.iter().all(|head| head.count > 0) && i32::try_from(n_rows).is_ok();
        ensure!(complete && in_range, "the keys under 'ple' do not fit together");

        let model = layer.shared().at(Site::Input);
        let name = "per_layer_token_embd.weight";
        let table = model.weight(name, [size, model.shape(name).map_or(0, |shape| shape[1]).max(n_rows as usize)])?;
        model.read_lazily(table);
        model.require_past_tokens();
        let multipliers = multipliers[index * len..][..len].into();
        let hash_heads = hash_heads[index * n_heads..][..n_heads].into();
        Ok(Some(Self { multipliers, hash_heads, table, n_embd: n_heads * size, index }))
    }

    /// `[n_embd, n_tokens]`. `fill_ids` gives the ids of a token and of those before it.
    pub fn look_up<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        fill_ids: impl Fn(&InputSource<'_>, &BatchToken, &mut [u64]) + Send + 'static,
    ) -> Tensor<'g> {
        let Self { multipliers, hash_heads, .. } = self.clone();
        let rows = builder.input(
            format_args!("inp_ngrams_{}", self.index),
            [hash_heads.len() * builder.n_tokens()],
            move |source, out| {
                let mut tokens = vec![0; multipliers.len()];
                let per_len = hash_heads.len() / (multipliers.len() - 1);
                for (token, rows) in source.ubatch.tokens.iter().zip(out.chunks_exact_mut(hash_heads.len())) {
                    fill_ids(source, token, &mut tokens);
                    for (head, (row, &HashHead { start, count })) in rows.iter_mut().zip(hash_heads.iter()).enumerate()
                    {
                        let terms = tokens.iter().zip(multipliers.iter()).take(head / per_len + 2);
                        let hash = terms.fold(0, |hash, (&token, &factor)| hash ^ token.wrapping_mul(factor));
                        *row = (start + hash % count) as i32;
                    }
                }
            },
        );
        builder.weight(self.table).get_rows(rows).reshape([self.n_embd, builder.n_tokens()])
    }
}

/// From the products of keys and queries, `[n_embd, n_streams, n_tokens]`, to how much each stream takes in.
pub fn signed_root_gate(products: Tensor<'_>) -> Tensor<'_> {
    let scores = products.sum_rows() * (products.dim(0) as f32).sqrt().recip();
    (scores.unary(Unary::ABS).clamp(1e-6, f32::INFINITY).sqrt() * scores.unary(Unary::SGN)).unary(Unary::SIGMOID)
}
