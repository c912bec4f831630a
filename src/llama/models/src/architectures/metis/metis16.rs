//! Metis runs its layers several times over several residual streams. Each token has a memory of its earlier passes.

use crate::architectures::prelude::*;

/// What passes from layer to layer beside the residual streams.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Saved {
    MemoryKeys,
    MemoryValues,
    /// A running mean of the routes.
    RouteHistory,
    /// The last route, its entropy and its confidence.
    LastRoute,
    /// The features that the router reads.
    RouterFeatures,
    /// The probability of another pass.
    Continuation,
    LastPassState,
}

impl TensorKey for Saved {}

#[derive(Clone, Copy)]
struct Sizes {
    streams: usize,
    passes: usize,
    route: usize,
    n_slots: usize,
}

struct DepthMemory {
    streams: usize,
    /// From the state, and from what is known of the route.
    write: [Linear; 2],
    entry_biases: Weight,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    gate: [Weight; 2],
}

impl DepthMemory {
    fn load(scope: &Scope<'_>, sizes: Sizes) -> Result<Self> {
        let own = scope.within("depth_mem_");
        let n_embd = scope.hparams.n_embd;
        let size = scope.size("metis.memory_length")?;
        Ok(Self {
            streams: sizes.streams,
            write: [
                Linear::plain(&own, "state_write", [n_embd, size])?,
                Linear::plain(&own, "meta_write", [sizes.route + 3, size])?,
            ],
            entry_biases: own.weight("entry_bias.weight", [size, sizes.n_slots])?,
            query: Linear::biased(&own, "query", [n_embd, size])?,
            key: Linear::biased(&own, "key", [size, size])?,
            value: Linear::biased(&own, "value", [size, size])?,
            output: Linear::biased(&own, "out", [size, n_embd])?,
            gate: [
                own.weight("stream_gate.weight", [n_embd, sizes.streams])?,
                own.weight("stream_gate.bias", [sizes.streams])?,
            ],
        })
    }

    /// The streams with what they fetch, and the mean of that.
    fn read<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> [Tensor<'g>; 2] {
        let streams = x.unflatten(0, x.dim(0) / self.streams);
        let queries = self.query.forward(builder, streams);
        let weights =
            (builder.saved(Saved::MemoryKeys).mul_mat(queries) * (queries.dim(0) as f32).sqrt().recip()).soft_max();
        let fetched = self.output.forward(builder, builder.saved(Saved::MemoryValues).mul_mat(weights));
        let gate = (streams * builder.weight(self.gate[0])).sum_rows() + builder.weight(self.gate[1]).unflatten(0, 1);
        [x + (fetched * gate.unary(Unary::SIGMOID)).flatten_rows(), stream_mean(fetched.flatten_rows(), self.streams)]
    }

    fn write<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, mem_slot: usize) {
        let known = builder.saved(Saved::LastRoute).concat(builder.saved(Saved::Continuation), 0);
        let written =
            self.write[0].forward(builder, stream_mean(x, self.streams)) + self.write[1].forward(builder, known);
        let written = written + builder.weight(self.entry_biases).cast(Type::F32).narrow(1, mem_slot, 1);
        for (name, matrix, dim) in [(Saved::MemoryKeys, self.key, 1), (Saved::MemoryValues, self.value, 0)] {
            let new = matrix.forward(builder, written).unflatten(dim, 1);
            builder.save(name, if mem_slot == 0 { new } else { builder.saved(name).concat(new, dim) });
        }
    }
}

/// A sum of projections of the state, of what was fetched, of the state's change, and of something about routes.
struct Features {
    matrices: [Linear; 4],
    bias: Weight,
}

impl Features {
    fn load(scope: &Scope<'_>, name: &str, last: &str, route: usize) -> Result<Self> {
        let load = |part, len| Linear::plain(scope, &format!("{name}_{part}"), [len, route]);
        let n_embd = scope.hparams.n_embd;
        let matrices = [load("state", n_embd)?, load("retr", n_embd)?, load("diff", n_embd)?, load(last, route)?];
        Ok(Self { matrices, bias: scope.weight(&format!("{name}.bias"), [route])? })
    }

    fn apply<'g>(&self, builder: &GraphBuilder<'g>, state: Tensor<'g>, others: [Option<Tensor<'g>>; 3]) -> Tensor<'g> {
        let terms = self.matrices[1..].iter().zip(others).filter_map(|(matrix, x)| Some(matrix.forward(builder, x?)));
        terms.fold(self.matrices[0].forward(builder, state), |sum, term| sum + term) + builder.weight(self.bias)
    }
}

/// A hyper-connection with fixed weights for each pass.
fn connected<B: Block>(
    layer: &Scope<'_>,
    name: &str,
    sizes: Sizes,
    round: usize,
    branch: B,
) -> Result<impl Block + use<B>> {
    let Sizes { streams, passes, .. } = sizes;
    let own = layer.within(&format!("hc_{name}_"));
    let mixing = own.weight("mix.weight", [streams, streams, passes])?;
    let [read, write] = [own.weight("read.weight", [streams, passes])?, own.weight("write.weight", [streams, passes])?];
    Ok(step(move |builder, x| {
        let all = x.unflatten(0, x.dim(0) / streams);
        let n_tokens = x.dim(1);
        let [read, write] = [read, write].map(|it| builder.weight(it).narrow(1, round, 1).repeat([streams, n_tokens]));
        let mixing = builder.weight(mixing).narrow(2, round, 1).transpose().repeat([streams, streams, n_tokens]);
        all.dsv4_hc_post(branch.forward(builder, all.dsv4_hc_pre(read)), write, Some(mixing)).flatten_rows()
    }))
}

/// Each pass adds its own share of one change of low rank to the projections.
fn attention(layer: &Scope<'_>, sizes: Sizes, round: usize) -> Result<impl Block + use<>> {
    let spec = AttentionSpec { fused: true, bias: Bias::Unusual, ..AttentionSpec::of(layer) };
    let attention = spec.load(layer)?;
    let widths = spec.widths();
    let rank = layer.size("attention.pass_lora_rank")?;
    let own = layer.within("attn_pass_");
    let change = (
        Linear::plain(&own, "lora_down", [spec.n_embd, rank])?,
        Linear::plain(&own, "lora_up", [rank, widths.iter().sum()])?,
    );
    let shares = own.weight("gate.weight", [sizes.passes])?;
    Ok(step(move |builder, x| {
        let changes = (change.forward(builder, x) * builder.weight(shares).narrow(0, round, 1)).split(widths);
        let projected = attention.projections.apply(builder, x);
        attention.attend(builder, x, [0, 1, 2].map(|part| projected[part] + changes[part]))
    }))
}

/// Experts in a narrow space. They leave what the memory keeps of their route.
fn experts(layer: &Scope<'_>, route_size: usize) -> Result<impl Block + use<>> {
    let n_embd = layer.hparams.n_embd;
    let spec = MoeSpec::of(layer)?.with_shared(layer)?.in_latent_space(layer)?;
    let n_embd_exp = spec.expert.n_embd;
    let RouterSpec { n_expert, n_expert_used, .. } = spec.router;
    let down = Linear::plain(layer, "ffn_latent_down", [n_embd, n_embd_exp])?;
    let up = Linear::plain(layer, "ffn_latent_up", [n_embd_exp, n_embd])?;
    let router = Router::new(
        RouterSpec { gating: Gating::SoftmaxTopK, normalize: false, ..spec.router },
        Linear::biased(layer, "ffn_gate_inp", [n_embd_exp + route_size, n_expert])?.boxed(),
        Some(layer.weight("exp_probs_b.bias", [n_expert])?),
        ExpertGroups::default(),
    )?;
    let shared = spec.shared.map(|shared| FeedForwardSpec { n_embd: n_embd_exp, ..shared }.load(layer)).transpose()?;
    let experts = spec.expert.load_stacked(layer, n_expert)?;
    let signatures = layer.weight("ffn_exp_embd.weight", [route_size, n_expert])?;
    Ok(step(move |builder, x| {
        let latent = down.forward(builder, x);
        let n_tokens = x.dim(1);
        let logits = router.logits.forward(builder, latent.concat(builder.saved(Saved::RouterFeatures), 0));
        let Route { ids, weights } = router.route_logits(builder, logits, |ids| ids);
        let mixed = Route::sum(experts.apply(builder, latent.unflatten(1, 1), Some(ids)) * weights)
            + shared.forward(builder, latent);
        let route = Route::sum(
            builder.weight(signatures).get_rows(ids.reshape([n_expert_used * n_tokens])).unflatten(1, n_expert_used)
                * weights,
        );
        let probs = logits.soft_max();
        let entropy = (probs * probs.clamp(1e-9, 1.0).log()).sum_rows() * -1.0;
        builder.save(Saved::LastRoute, route.concat(entropy, 0).concat(probs.max_pool(n_expert), 0));
        builder.save(Saved::RouteHistory, (builder.saved(Saved::RouteHistory) + route) * 0.5);
        up.forward(builder, mixed)
    }))
}

/// What ends a pass: one more read of the memory, and a write that says how much another pass is wanted.
fn review(scope: &Scope<'_>, sizes: Sizes, mem_slot: usize) -> Result<impl Block + use<>> {
    let memory = DepthMemory::load(scope, sizes)?;
    let features = Features::load(scope, "depth_mem_route", "hist", sizes.route)?;
    let hidden = Features::load(scope, "cont_hidden", "route", sizes.route)?;
    let output = Linear::biased(scope, "cont_output", [sizes.route, 1])?;
    let limit: f32 = scope.keys.get("metis.continuation_logit_limit")?;
    Ok(step(move |builder, x| {
        let [x, fetched] = memory.read(builder, x);
        let state = stream_mean(x, sizes.streams);
        let change = state - builder.saved(Saved::LastPassState);
        let sum = |features: &Features, last| features.apply(builder, state, [fetched, change, last].map(Some));
        let logit = output.forward(
            builder,
            sum(&hidden, sum(&features, builder.saved(Saved::RouteHistory)).unary(Unary::TANH)).unary(Unary::SILU),
        );
        let [size, moved] = [state, change].map(|it| (it.sqr().sum_rows() * (it.dim(0) as f32).recip()).sqrt());
        let novelty = (moved / size.clamp(1e-6, f32::INFINITY)).unary(Unary::TANH).scale_bias(1.0, -0.5);
        builder.save(Saved::Continuation, (logit + novelty).clamp(-limit, limit).unary(Unary::SIGMOID));
        builder.save(Saved::LastPassState, state);
        memory.write(builder, x, mem_slot);
        x
    }))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let hparams = model.hparams;
    let norm = NormKind::rms(model)?;
    let (streams, expand) = expand_streams(model)?;
    let passes = model.size("metis.pass_count")?;
    let route = model.size("metis.route_length")?;
    let depth = hparams.n_layer / passes;
    let n_attending = hparams.n_head_kv.iter().filter(|&&n_head| n_head > 0).count();
    let repeats = depth > 0 && hparams.n_head_kv.chunks(depth).all(|n_head| n_head == &hparams.n_head_kv[..depth]);
    ensure!(
        repeats && depth * passes == hparams.n_layer && n_attending > 0,
        "the layers are not {passes} like passes with attention"
    );
    let sizes = Sizes { streams, passes, route, n_slots: n_attending + passes };
    let mut n_written = 0;
    let decoder = Transformer::decoder(model, norm, |slot| {
        let layer = &model.layer(slot.index() % depth).at(slot.site);
        let round = slot.index() / depth;
        let shared = &slot.shared();
        if round > 0 {
            slot.ignore_scales("attn_qkv attn_output ffn_gate_shexp ffn_up_shexp ffn_down_shexp");
            slot.ignore_scales("ffn_gate_exps ffn_up_exps ffn_gate_up_exps ffn_down_exps");
        }
        let mixer = if is_attention_layer(layer) {
            attention(layer, sizes, round)?.boxed()
        } else {
            Mamba2::load(&layer.repeated_as(slot), NormKind::Rms(model.keys.get("ssm.norm_epsilon")?))?.boxed()
        };
        let mixing = connected(layer, "attn", sizes, round, (norm.named(layer, "attn_norm")?, mixer))?;
        let pointwise =
            connected(layer, "ffn", sizes, round, (norm.named(layer, "ffn_norm")?, experts(layer, route)?))?;
        let memory = DepthMemory::load(shared, sizes)?;
        let features = Features::load(shared, "depth_mem_route", "hist", route)?;
        let mem_slot = n_written;
        let writes = is_attention_layer(layer);
        let ends = slot.ends_period(depth);
        n_written += usize::from(writes) + usize::from(ends);
        let block = step(move |builder, x| {
            let (x, fetched) = if mem_slot > 0 {
                let [x, fetched] = memory.read(builder, x);
                (x, Some(fetched))
            } else {
                (x, None)
            };
            let summed = features.apply(
                builder,
                stream_mean(x, streams),
                [fetched, None, Some(builder.saved(Saved::RouteHistory))],
            );
            builder.save(Saved::RouterFeatures, summed.unary(Unary::TANH));
            let x = pointwise.forward(builder, mixing.forward(builder, x));
            if writes {
                memory.write(builder, x, mem_slot);
            }
            x
        });
        Ok((block, ends.then(|| review(shared, sizes, n_written - 1)).transpose()?))
    })?;
    let offsets = model.at(Site::Layer(0)).weight("stream_embd.weight", [streams, hparams.n_embd])?;
    let start = step(move |builder, x| {
        let x = x + builder.weight(offsets).transpose().reshape([x.dim(0)]);
        builder.save(Saved::LastPassState, stream_mean(x, streams));
        builder.save(Saved::RouteHistory, builder.graph.filled([route, x.dim(1)], 0.0));
        builder.save(Saved::Continuation, builder.graph.filled([1, x.dim(1)], 0.0));
        x
    });
    Transformer {
        open: Steps::of((expand, start)),
        close: Steps::of(step(move |_, x| stream_mean(x, streams))),
        ..decoder
    }
    .boxed()
}
