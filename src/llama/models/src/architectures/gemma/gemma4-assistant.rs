//! Gemma 4's draft model.

use crate::architectures::prelude::*;

/// Gemma 4's layers with queries alone, which attend to the target's KV cache.
struct Assistant {
    /// That of the target's token table.
    shape: [usize; 2],
    input: Linear,
    layers: Stack,
    norm: Norm,
    head: Linear,
    state: Linear,
}

impl Network for Assistant {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>) -> Output<'g> {
        let tokens = match builder.key.input_kind {
            InputKind::Tokens => {
                builder.target_tensor(TargetTensor::TokenEmbd, self.shape).get_rows(Embedding::ids(builder))
            }
            _ => Embedding::input_embd(builder),
        };
        let x = self.input.forward(builder, (tokens * (self.shape[0] as f32).sqrt()).concat(builder.states(), 0));
        let normed = self.norm.forward(builder, self.layers.run(builder, x, builder.hands_over_all()));
        builder.hand_over(self.state.forward(builder, normed));
        let [hidden] = builder.select_outputs([normed]);
        Output { hidden, logits: Some(self.head.forward(builder, hidden)) }
    }
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let hparams = model.hparams;
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 0)?;
    let n_embd_target = model.size("embedding_length_out")?;
    model.set_n_embd_inp(n_embd_target);
    model.require_hidden_states(n_embd_target);
    model.borrow_target_kv_cache();
    model.ignore(&["masked_embd_", "output.weight"]);
    let layers = Stack::load(model, hparams.n_layer_all(), |layer| {
        let spec =
            AttentionSpec { scale: Some(1.0), cached: false, n_head_kv: 1, ..AttentionSpec::rotary(layer, Neox)? };
        let spec = spec.with_swa(layer, swa_pattern.at(layer), SwaRope::Local)?;
        let head_dim = spec.head_dim_k;
        let sdpa = spec.load_sdpa(layer)?;
        let queries = (
            Linear::plain(layer, "attn_q", [hparams.n_embd, spec.n_head * head_dim])?,
            step(move |_, x| x.unflatten(0, head_dim)),
        );
        let queries = (queries, (norm.load(layer, "attn_q_norm", head_dim)?, spec.rope));
        let slot = KvLayerId(spec.swa.is_some().into());
        let attend = step(move |builder, q| match builder.host.kv_layer(slot) {
            Some(_) => Sdpa { cache: Some(slot), ..sdpa }.attend_shared_kv(builder, q, head_dim),
            // A graph without a target shows where the weights are used.
            None => sdpa.attend(builder, [q; 3]),
        });
        let attention =
            ((queries, attend), Linear::plain(layer, "attn_output", [spec.n_head * head_dim, hparams.n_embd])?);
        let block = Layer::sandwich(layer, norm, attention, FeedForward::geglu(layer)?)?;
        Ok((block, times_weight(Some(layer.weight("layer_output_scale.weight", [1])?))))
    })?;
    Ok(Box::new(Assistant {
        shape: [n_embd_target, hparams.n_vocab],
        input: Linear::plain(&model.at(Site::Layer(0)), "nextn.pre_projection", [2 * n_embd_target, hparams.n_embd])?,
        layers,
        norm: norm.named(model, "output_norm")?,
        head: Linear::head(model)?,
        state: Linear::plain(model, "nextn.post_projection", [hparams.n_embd, n_embd_target])?,
    }))
}
