//! Backend sampling: samplers that run inside the graph, so that only their results leave the device.

use anyhow::{Result, ensure};
use ggml_client::{Element, Graph, Port, Scheduler, Tensor, Type};
use llama_models::{Ports, Stage, Ubatch};

use super::Context;
use crate::Batch;
use crate::storage::distinct;

/// What a sampler has made of a row of logits: tensors in a graph, or their ports.
#[derive(Clone, Copy)]
pub struct Sampled<T> {
    pub token: Option<T>,
    pub logits: Option<T>,
    pub probabilities: Option<T>,
    /// The token of each logit and probability, unless they are still the whole vocabulary's.
    pub candidates: Option<T>,
}

pub(super) type SampledPorts = Sampled<Port>;

/// The values of a [`Sampled`]. What it lacks is empty.
#[derive(Default)]
pub struct SampledRow {
    pub token: Option<i32>,
    pub logits: Vec<f32>,
    pub probabilities: Vec<f32>,
    pub candidates: Vec<i32>,
}

pub trait GraphSampler: Send {
    /// A batch begins. Random numbers that were drawn for the one before and not accepted are rewound.
    fn begin_batch(&self);

    /// A graph begins, so the tensors of the one before must be forgotten.
    fn begin_graph(&self);

    /// Adds the nodes for one output of its sequence.
    fn build<'g>(&self, logits: Tensor<'g>) -> Sampled<Tensor<'g>>;

    /// Fills the inputs that it added, before each run.
    fn fill_inputs(&self);
}

impl SampledPorts {
    pub(super) fn read(&self, scheduler: &mut Scheduler) -> Result<SampledRow> {
        fn values<T: Element>(scheduler: &mut Scheduler, port: Option<Port>) -> Result<Vec<T>> {
            Ok(port.map(|port| scheduler.read(port)).transpose()?.unwrap_or_default())
        }
        Ok(SampledRow {
            token: values(scheduler, self.token)?.first().copied(),
            logits: values(scheduler, self.logits)?,
            probabilities: values(scheduler, self.probabilities)?,
            candidates: values(scheduler, self.candidates)?,
        })
    }
}

impl Context {
    pub(super) fn check_sampling(&self, stage: Stage, batch: &Batch) -> Result<()> {
        if !self.has_backend_sampling(stage) {
            return Ok(());
        }
        let all_outputs = self.wants_all_outputs(stage);
        for &seq_id in self.samplers.keys() {
            let outputs =
                batch.tokens().iter().filter(|entry| (entry.output || all_outputs) && entry.seq_ids.contains(seq_id));
            let count = outputs.count();
            let most = self.sizes.n_outputs_max_per_seq;
            ensure!(
                count <= most,
                "sequence {seq_id} has a sampler and {count} outputs, more than n_outputs_max_per_seq = {most}"
            );
        }
        Ok(())
    }

    /// An encoder gives no logits.
    fn has_backend_sampling(&self, stage: Stage) -> bool {
        !self.samplers.is_empty() && (stage == Stage::Decode || !self.traits().arch.has_encoder)
    }

    /// For each output, the sequence whose sampler reads it.
    pub(super) fn sampler_seqs_of(&self, stage: Stage, ubatch: &Ubatch) -> Vec<Option<usize>> {
        if !self.has_backend_sampling(stage) {
            return Vec::new();
        }
        let seq_ids = ubatch.outputs.iter().map(|&entry| ubatch.tokens[entry].seq_id());
        seq_ids.map(|seq_id| self.samplers.contains_key(&seq_id).then_some(seq_id)).collect()
    }

    pub(super) fn build_sampling(
        &self,
        graph: &Graph,
        ports: &Ports,
        sampler_seqs: &[Option<usize>],
    ) -> Vec<SampledPorts> {
        let Some(logits) = ports.logits.map(|port| graph.tensor(port)) else { return Vec::new() };
        for sampler in self.samplers.values() {
            sampler.begin_graph();
        }
        let output = |tensor: Option<Tensor<'_>>, ty: Type| {
            tensor.map(|it| {
                if it.ty() == ty { it.output() } else { graph.fail(format!("a sampler gave {it:?} for {ty} values")) }
            })
        };
        let sample = |(row, seq_id): (usize, &Option<usize>)| {
            let [_, stride, all, _] = logits.strides();
            let own =
                || logits.view([logits.dim(0), 1, 1, 1], [stride, all, all], row * stride).reshape([logits.dim(0)]);
            let made = seq_id.map(|seq_id| self.samplers[&seq_id].build(own()));
            Sampled {
                token: output(made.and_then(|it| it.token), Type::I32),
                logits: output(made.and_then(|it| it.logits), Type::F32),
                probabilities: output(made.and_then(|it| it.probabilities), Type::F32),
                candidates: output(made.and_then(|it| it.candidates), Type::I32),
            }
        };
        sampler_seqs.iter().enumerate().map(sample).collect()
    }

    pub(super) fn fill_sampler_inputs(&self, sampler_seqs: &[Option<usize>]) {
        if self.loaded.as_ref().is_none_or(|loaded| loaded.sampled.is_empty()) {
            return;
        }
        for seq_id in distinct(sampler_seqs.iter().flatten()) {
            self.samplers[seq_id].fill_inputs();
        }
    }
}
