//! Backend sampling: samplers as nodes of a graph, so that a device need not send all logits back.

use ggml_client::{Device, Graph, Tensor, Type, Unary};

use crate::{Dist, LogitBias, Penalties, Temperature, Token};

/// No sampler adds more tensors than this for one output.
pub const MAX_TENSORS: usize = 48;

/// What one sampler hands to the next: llama.cpp's `llama_sampler_data`.
#[derive(Clone, Copy)]
pub struct SamplerData<'g> {
    pub logits: Tensor<'g>,
    pub probabilities: Option<Tensor<'g>>,
    pub selected: Option<Tensor<'g>>,
    /// The token of each logit. Without it, that is the logit's index.
    pub tokens: Option<Tensor<'g>>,
}

/// A sampler that can run in a graph.
pub enum BackendSampler<'a> {
    Greedy,
    Dist(&'a mut Dist),
    TopK(usize),
    TopP(f32),
    MinP(f32),
    Temperature(Temperature),
    LogitBias(&'a LogitBias),
    Penalties(&'a Penalties),
}

/// The inputs of one use of a sampler, and the size of its table of tokens if it has one.
pub struct Inputs<T> {
    pub tensors: Vec<T>,
    pub table_len: usize,
}

fn flat(tensor: Tensor) -> Tensor {
    tensor.reshape([tensor.n_elements()])
}

fn gather<'g>(values: Tensor<'g>, indices: Tensor<'g>) -> Tensor<'g> {
    flat(values.reshape([1, values.n_elements()]).get_rows(flat(indices)))
}

/// 1 where positive, and else 0.
fn step(tensor: Tensor) -> Tensor {
    tensor.unary(Unary::STEP)
}

impl<'g> SamplerData<'g> {
    fn tokens_at(&self, indices: Tensor<'g>) -> Tensor<'g> {
        self.tokens.map_or(indices, |tokens| gather(tokens, indices))
    }

    fn keep(&mut self, indices: Tensor<'g>) {
        self.logits = gather(self.logits, indices);
        self.tokens = Some(self.tokens_at(indices));
    }

    /// Shapes are fixed, so a candidate that is dropped only gets a logit of minus infinity.
    fn keep_where_positive(&mut self, margin: Tensor<'g>) {
        self.logits = self.logits + step(margin).log();
    }

    /// For each candidate, the value that an input table of `n_tokens` tokens gives it, or 0.
    fn look_up(&self, n_vocab: usize, n_tokens: usize) -> (Tensor<'g>, Inputs<Tensor<'g>>) {
        let graph = self.logits.graph();
        let table_len = if self.tokens.is_some() { n_vocab } else { self.logits.n_elements() };
        let n_tokens = n_tokens.clamp(1, table_len.max(1));
        let ids = graph.input(Type::I32, [n_tokens]);
        let values = graph.input(Type::F32, [1, n_tokens]);
        // One more slot takes the entries that are not in use, and answers for tokens beyond the table.
        let table = flat(graph.filled([1, table_len + 1], 0.0).set_rows(values, ids));
        let found = match self.tokens {
            Some(tokens) => gather(table, tokens.cast(Type::F32).clamp(0.0, table_len as f32).cast(Type::I32)),
            None => table.narrow(0, 0, table_len),
        };
        (found, Inputs { tensors: vec![ids, values], table_len })
    }

    fn sample_dist(&mut self, uniform: Tensor<'g>) {
        let probabilities = self.logits.soft_max();
        let sums = probabilities.cumsum();
        // Rounding may leave the total under the number, and the last candidate may be impossible.
        let total = sums.narrow(0, sums.dim(0) - 1, 1);
        let passed = step((sums - uniform) * -1.0) * step((sums - total) * -1.0);
        self.selected = Some(self.tokens_at(passed.sum_rows().cast(Type::I32)));
        self.probabilities = Some(probabilities);
    }

    fn apply_temperature(&mut self, temperature: Temperature) {
        let n = self.logits.n_elements();
        if temperature.temp <= 0.0 {
            self.keep(self.logits.argmax());
        } else if temperature.delta <= 0.0 {
            self.logits = self.logits * temperature.temp.recip();
        } else if n > 1 {
            let p = self.logits.soft_max().clamp(1e-10, 1.0);
            let normalized_entropy = (p * p.log()).sum_rows() * -(n as f32).ln().recip();
            let (lowest, width) = temperature.range();
            self.logits = self.logits
                / (normalized_entropy.log() * temperature.exponent).unary(Unary::EXP).scale_bias(width, lowest);
        }
    }

    fn penalize(&mut self, penalties: &Penalties, counts: Tensor<'g>) {
        let occurs = step(counts);
        let repeat = penalties.repeat;
        let change = step(self.logits).scale_bias(repeat.recip() - repeat, repeat - 1.0);
        let scaled = self.logits * (change * occurs).scale_bias(1.0, 1.0);
        self.logits = scaled - (counts * penalties.frequency + occurs * penalties.presence);
    }
}

impl BackendSampler<'_> {
    /// Whether each output of a sequence can be sampled before the one before it is accepted.
    pub fn allows_several_outputs(&self) -> bool {
        !matches!(self, Self::Penalties(_))
    }

    /// Whether a device has every operator that this needs, on a large vocabulary.
    pub fn runs_on(&self, device: Device) -> bool {
        let trial = Graph::build(2 * MAX_TENSORS, |graph| {
            let [logits, tokens] = [Type::F32, Type::I32].map(|ty| graph.input(ty, [1 << 17]));
            let mut data = SamplerData { logits, probabilities: None, selected: None, tokens: Some(tokens) };
            self.build(&mut data);
            for result in [Some(data.logits), data.selected, data.tokens].into_iter().flatten() {
                result.emit();
            }
            graph.nodes().all(|node| device.supports(node))
        });
        matches!(trial, Ok((_, true)))
    }

    pub fn build<'g>(&self, data: &mut SamplerData<'g>) -> Inputs<Tensor<'g>> {
        data.logits = flat(data.logits);
        let logits = data.logits;
        let n = data.logits.n_elements();
        let mut inputs = Inputs { tensors: Vec::new(), table_len: 0 };
        match *self {
            Self::Greedy => data.selected = Some(data.tokens_at(logits.argmax())),
            Self::Dist(_) => {
                inputs.tensors.push(logits.graph().input(Type::F32, [1]));
                data.sample_dist(inputs.tensors[0]);
            }
            Self::TopK(k) => data.keep(logits.top_k(k.min(n))),
            Self::TopP(p) => {
                data.keep(logits.argsort_top_k(n));
                let probabilities = data.logits.soft_max();
                let before = probabilities.cumsum() - probabilities;
                data.keep_where_positive(before.scale_bias(-1.0, p.max(1e-30)));
            }
            Self::MinP(p) => {
                let below_best = logits - gather(logits, logits.argmax());
                data.keep_where_positive(below_best.scale_bias(1.0, (-p.ln()).max(1e-30)));
            }
            Self::Temperature(temperature) => data.apply_temperature(temperature),
            Self::LogitBias(bias) => {
                let biases;
                (biases, inputs) = data.look_up(bias.n_vocab, bias.biases.len());
                data.logits = logits + biases;
            }
            Self::Penalties(penalties) => {
                let counts;
                (counts, inputs) = data.look_up(penalties.n_vocab, penalties.last_n);
                data.penalize(penalties, counts);
            }
        }
        inputs
    }

    /// The bits of each input that [`build`](Self::build) made, if the first has `len` elements.
    pub fn input_bits(&mut self, len: usize, table_len: usize, several_outputs: bool) -> Vec<Vec<u32>> {
        let table = |entries: &mut dyn Iterator<Item = (Token, f32)>| {
            let known = entries.filter(|&(token, _)| (token as usize) < table_len);
            let padded = known.chain(std::iter::repeat((table_len as Token, 0.0))).take(len);
            let (ids, values) = padded.map(|(token, value)| (token as u32, value.to_bits())).unzip();
            vec![ids, values]
        };
        match self {
            Self::Dist(dist) => vec![vec![dist.uniform_for_graph(several_outputs).max(1e-30).to_bits()]],
            Self::LogitBias(bias) => table(&mut bias.biases.iter().map(|(&token, &bias)| (token, bias))),
            Self::Penalties(penalties) => table(&mut penalties.counts.iter().map(|(&token, &n)| (token, n as f32))),
            _ => Vec::new(),
        }
    }
}
