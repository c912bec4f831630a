//! Metis runs its layers several times, over several streams. Each token has a memory of its own earlier passes.

use super::mamba::attends;
use super::prelude::*;

pub const ALL: Family = &[("metis16", metis)];

/// What passes from layer to layer beside the streams.
const KEYS: &str = "the memory's keys";
const VALUES: &str = "the memory's values";
const HISTORY: &str = "the history of routes";
const ROUTING: &str = "the last route, its entropy and its confidence";
const CONTINUATION: &str = "the wish to go on";
const LAST_STATE: &str = "the last pass's state";

#[derive(Clone, Copy)]
struct Sizes {
    streams: usize,
    passes: usize,
    route: usize,
    entries: usize,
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
        let (own, width, size) = (scope.within("depth_mem_"), scope.hparams.n_embd, scope.size("metis.memory_length")?);
        Ok(Self {
            streams: sizes.streams,
            write: [
                Linear::plain(&own, "state_write", [width, size])?,
                Linear::plain(&own, "meta_write", [sizes.route + 3, size])?,
            ],
            entry_biases: own.weight("entry_bias.weight", [size, sizes.entries])?,
            query: Linear::biased(&own, "query", [width, size])?,
            key: Linear::biased(&own, "key", [size, size])?,
            value: Linear::biased(&own, "value", [size, size])?,
            output: Linear::biased(&own, "out", [size, width])?,
            gate: [
                own.weight("stream_gate.weight", [width, sizes.streams])?,
                own.weight("stream_gate.bias", [sizes.streams])?,
            ],
        })
    }

    /// The streams with what they fetch, and the mean of that.
    fn read<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> [Tensor<'g>; 2] {
        let streams = x.unflatten(0, x.dim(0) / self.streams);
        let queries = self.query.forward(pass, streams);
        let weights = (pass.recall(KEYS).mul_mat(queries) * (queries.dim(0) as f32).sqrt().recip()).soft_max();
        let fetched = self.output.forward(pass, pass.recall(VALUES).mul_mat(weights));
        let gate = (streams * pass.weight(self.gate[0])).sum_rows() + pass.weight(self.gate[1]).unflatten(0, 1);
        [x + (fetched * gate.unary(Unary::SIGMOID)).flatten_rows(), stream_mean(fetched.flatten_rows(), self.streams)]
    }

    fn write<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, entry: usize) {
        let known = pass.recall(ROUTING).concat(pass.recall(CONTINUATION), 0);
        let written = self.write[0].forward(pass, stream_mean(x, self.streams)) + self.write[1].forward(pass, known);
        let written = written + pass.weight(self.entry_biases).cast(Type::F32).narrow(1, entry, 1);
        for (name, matrix, dim) in [(KEYS, self.key, 1), (VALUES, self.value, 0)] {
            let new = matrix.forward(pass, written).unflatten(dim, 1);
            pass.remember(name, if entry == 0 { new } else { pass.recall(name).concat(new, dim) });
        }
    }
}

/// A sum of projections of the state, of what was fetched, of the state's change, and of something about routes.
struct Features([Linear; 4], Weight);

impl Features {
    fn load(scope: &Scope<'_>, name: &str, last: &str, route: usize) -> Result<Self> {
        let (load, width) =
            (|part, len| Linear::plain(scope, &format!("{name}_{part}"), [len, route]), scope.hparams.n_embd);
        let matrices = [load("state", width)?, load("retr", width)?, load("diff", width)?, load(last, route)?];
        Ok(Self(matrices, scope.weight(&format!("{name}.bias"), [route])?))
    }

    fn apply<'g>(&self, pass: &GraphBuilder<'g>, state: Tensor<'g>, others: [Option<Tensor<'g>>; 3]) -> Tensor<'g> {
        let terms = self.0[1..].iter().zip(others).filter_map(|(matrix, x)| Some(matrix.forward(pass, x?)));
        terms.fold(self.0[0].forward(pass, state), |sum, term| sum + term) + pass.weight(self.1)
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
    let (Sizes { streams, passes, .. }, own) = (sizes, layer.within(&format!("hc_{name}_")));
    let mixing = own.weight("mix.weight", [streams, streams, passes])?;
    let [read, write] = [own.weight("read.weight", [streams, passes])?, own.weight("write.weight", [streams, passes])?];
    Ok(step(move |pass, x| {
        let (all, n) = (x.unflatten(0, x.dim(0) / streams), x.dim(1));
        let [read, write] = [read, write].map(|it| pass.weight(it).narrow(1, round, 1).repeat([streams, n]));
        let mixing = pass.weight(mixing).narrow(2, round, 1).transpose().repeat([streams, streams, n]);
        all.dsv4_hc_post(branch.forward(pass, all.dsv4_hc_pre(read)), write, Some(mixing)).flatten_rows()
    }))
}

/// Each pass adds its own share of one change of low rank to the projections.
fn attention(layer: &Scope<'_>, sizes: Sizes, round: usize) -> Result<impl Block + use<>> {
    let spec = AttentionSpec { fused: true, bias: Bias::Unusual, ..AttentionSpec::of(layer) };
    let (attention, widths, rank) = (spec.load(layer)?, spec.widths(), layer.size("attention.pass_lora_rank")?);
    let own = layer.within("attn_pass_");
    let change = (
        Linear::plain(&own, "lora_down", [spec.width, rank])?,
        Linear::plain(&own, "lora_up", [rank, widths.iter().sum()])?,
    );
    let shares = own.weight("gate.weight", [sizes.passes])?;
    Ok(step(move |pass, x| {
        let changes = (change.forward(pass, x) * pass.weight(shares).narrow(0, round, 1)).split(widths);
        let projected = attention.projections.apply(pass, x);
        attention.attend(pass, x, [0, 1, 2].map(|part| projected[part] + changes[part]))
    }))
}

const FEATURES: &str = "the features for routing";

/// Experts in a narrow space. They leave what the memory keeps of their route.
fn experts(layer: &Scope<'_>, route_size: usize) -> Result<impl Block + use<>> {
    let (width, spec) = (layer.hparams.n_embd, ExpertsSpec::of(layer)?.with_shared(layer)?.in_latent_space(layer)?);
    let (inner, RouterSpec { count, used, .. }) = (spec.expert.width, spec.router);
    let (down, up) = (
        Linear::plain(layer, "ffn_latent_down", [width, inner])?,
        Linear::plain(layer, "ffn_latent_up", [inner, width])?,
    );
    let router = Router::new(
        RouterSpec { gating: Gating::SoftmaxOfChosen, normalize: false, ..spec.router },
        Linear::biased(layer, "ffn_gate_inp", [inner + route_size, count])?.boxed(),
        Some(layer.weight("exp_probs_b.bias", [count])?),
        [0; 2],
    )?;
    let shared = spec.shared.map(|shared| FeedForwardSpec { width: inner, ..shared }.load(layer)).transpose()?;
    let (experts, signatures) =
        (spec.expert.load_stacked(layer, count)?, layer.weight("ffn_exp_embd.weight", [route_size, count])?);
    Ok(step(move |pass, x| {
        let (latent, n) = (down.forward(pass, x), x.dim(1));
        let logits = router.logits.forward(pass, latent.concat(pass.recall(FEATURES), 0));
        let Route { ids, weights } = router.route_logits(pass, logits, |ids| ids);
        let mixed =
            Route::sum(experts.apply(pass, latent.unflatten(1, 1), Some(ids)) * weights) + shared.forward(pass, latent);
        let route = Route::sum(pass.weight(signatures).get_rows(ids.reshape([used * n])).unflatten(1, used) * weights);
        let chances = logits.soft_max();
        let entropy = (chances * chances.clamp(1e-9, 1.0).log()).sum_rows() * -1.0;
        pass.remember(ROUTING, route.concat(entropy, 0).concat(chances.max_pool(count), 0));
        pass.remember(HISTORY, (pass.recall(HISTORY) + route) * 0.5);
        up.forward(pass, mixed)
    }))
}

/// What ends a pass: one more reading, and an entry that says how much another pass is wanted.
fn review(scope: &Scope<'_>, sizes: Sizes, entry: usize) -> Result<impl Block + use<>> {
    let (memory, features) =
        (DepthMemory::load(scope, sizes)?, Features::load(scope, "depth_mem_route", "hist", sizes.route)?);
    let (hidden, output) = (
        Features::load(scope, "cont_hidden", "route", sizes.route)?,
        Linear::biased(scope, "cont_output", [sizes.route, 1])?,
    );
    let limit: f32 = scope.keys.get("metis.continuation_logit_limit")?;
    Ok(step(move |pass, x| {
        let [x, fetched] = memory.read(pass, x);
        let state = stream_mean(x, sizes.streams);
        let change = state - pass.recall(LAST_STATE);
        let sum = |features: &Features, last| features.apply(pass, state, [fetched, change, last].map(Some));
        let logit = output
            .forward(pass, sum(&hidden, sum(&features, pass.recall(HISTORY)).unary(Unary::TANH)).unary(Unary::SILU));
        let [size, moved] = [state, change].map(|it| (it.sqr().sum_rows() * (it.dim(0) as f32).recip()).sqrt());
        let novelty = (moved / size.clamp(1e-6, f32::INFINITY)).unary(Unary::TANH).scale_bias(1.0, -0.5);
        pass.remember(CONTINUATION, (logit + novelty).clamp(-limit, limit).unary(Unary::SIGMOID));
        pass.remember(LAST_STATE, state);
        memory.write(pass, x, entry);
        x
    }))
}

fn metis(model: &Scope<'_>) -> Assembled {
    let (dims, norm, (streams, spread)) = (model.hparams, NormKind::rms(model)?, spread_streams(model)?);
    let (passes, route) = (model.size("metis.pass_count")?, model.size("metis.route_length")?);
    let (depth, n_attending) = (dims.n_layer / passes, dims.n_head_kv.iter().filter(|&&heads| heads > 0).count());
    let repeats = depth > 0 && dims.n_head_kv.chunks(depth).all(|pass| pass == &dims.n_head_kv[..depth]);
    ensure!(
        repeats && depth * passes == dims.n_layer && n_attending > 0,
        "the layers are not {passes} like passes with attention"
    );
    let (sizes, mut n_tokens) = (Sizes { streams, passes, route, entries: n_attending + passes }, 0);
    let decoder = Transformer::decoder(model, norm, |slot| {
        let (layer, round, shared) =
            (&model.layer(slot.index() % depth).at(slot.site), slot.index() / depth, &slot.shared());
        if round > 0 {
            slot.ignore_factors("attn_qkv attn_output ffn_gate_shexp ffn_up_shexp ffn_down_shexp");
            slot.ignore_factors("ffn_gate_exps ffn_up_exps ffn_gate_up_exps ffn_down_exps");
        }
        let mixer = match attends(layer) {
            true => attention(layer, sizes, round)?.boxed(),
            false => {
                Mamba2::load(&layer.repeated_as(slot), NormKind::Rms(model.keys.get("ssm.norm_epsilon")?))?.boxed()
            }
        };
        let mixing = connected(layer, "attn", sizes, round, (norm.named(layer, "attn_norm")?, mixer))?;
        let pointwise =
            connected(layer, "ffn", sizes, round, (norm.named(layer, "ffn_norm")?, experts(layer, route)?))?;
        let (memory, features) =
            (DepthMemory::load(shared, sizes)?, Features::load(shared, "depth_mem_route", "hist", route)?);
        let (entry, writes, ends) = (n_tokens, attends(layer), slot.ends_period(depth));
        n_tokens += usize::from(writes) + usize::from(ends);
        let own = step(move |pass, x| {
            let (x, fetched) =
                (entry > 0).then(|| memory.read(pass, x)).map_or((x, None), |[x, fetched]| (x, Some(fetched)));
            let summed = features.apply(pass, stream_mean(x, streams), [fetched, None, Some(pass.recall(HISTORY))]);
            pass.remember(FEATURES, summed.unary(Unary::TANH));
            let x = pointwise.forward(pass, mixing.forward(pass, x));
            if writes {
                memory.write(pass, x, entry);
            }
            x
        });
        Ok((own, ends.then(|| review(shared, sizes, n_tokens - 1)).transpose()?))
    })?;
    let offsets = model.at(Site::Layer(0)).weight("stream_embd.weight", [streams, dims.n_embd])?;
    let start = step(move |pass, x| {
        let x = x + pass.weight(offsets).transpose().reshape([x.dim(0)]);
        pass.remember(LAST_STATE, stream_mean(x, streams));
        pass.remember(HISTORY, pass.graph.filled([route, x.dim(1)], 0.0));
        pass.remember(CONTINUATION, pass.graph.filled([1, x.dim(1)], 0.0));
        x
    });
    Transformer {
        open: Steps::of((spread, start)),
        close: Steps::of(step(move |_, x| stream_mean(x, streams))),
        ..decoder
    }
    .boxed()
}
