//! Computing a plan: for each split, its copies and then its nodes.

use ggml_abi::ggml_tensor_flag;
use ggml_backend::transfer::{self, Rows};
use ggml_backend::{Backend, Buffer, Status};

use super::split::{Input, Plan, Split};
use super::{Callbacks, EvalCallback, EvalPhase, SchedBackend};
use crate::tensor::is_weight;

pub fn run(backends: &[SchedBackend], plan: &Plan, callbacks: &Callbacks) -> Status {
    let run = Run { backends, plan, callbacks };
    let mut before: Option<&Split> = None;
    for (index, split) in plan.splits.iter().enumerate() {
        let backend = &backends[split.backend_id];
        // The layout may give this split memory that the one before still uses. Copies would have waited for it.
        if let Some(before) =
            before.filter(|before| before.backend_id != split.backend_id && run.needed(split).next().is_none())
        {
            run.wait_for(&backends[before.backend_id]);
        }
        // Weights come last, so that the copy callback can read the other inputs, such as the chosen experts.
        for input in run.needed(split).filter(|input| !is_host_weight(input)) {
            run.copy(split, input);
        }
        if let Some(next) = plan.splits.get(index + 1) {
            run.prefetch(backend, next);
        }
        for input in run.needed(split).filter(|input| is_host_weight(input)) {
            run.copy(split, input);
        }

        // A copy has no way to fail, so its two ends are asked.
        run.needed(split).try_for_each(|input| backends[input.source_backend_id].handle.status())?;
        backend.handle.status()?;

        match &callbacks.eval {
            None => backend.handle.compute_async(split.graph())?,
            Some(callback) => compute_observed(backend.handle, split, callback)?,
        }
        if let Some(done) = backend.done.get(plan.copy_number) {
            backend.handle.record(**done);
        }
        before = Some(split);
    }
    Ok(())
}

fn is_host_weight(input: &Input) -> bool {
    is_weight(input.source) && Buffer::of(input.source).is_some_and(Buffer::is_host)
}

struct Run<'a> {
    backends: &'a [SchedBackend],
    plan: &'a Plan,
    callbacks: &'a Callbacks,
}

impl Run<'_> {
    fn needed(&self, split: &Split) -> impl Iterator<Item = &Input> {
        self.plan.inputs[split.inputs.clone()].iter().filter(|input| input.is_needed)
    }

    /// Waits until a backend is done with this computation's copies of the inputs.
    fn wait_for(&self, backend: &SchedBackend) {
        match backend.done.get(self.plan.copy_number) {
            Some(done) => done.synchronize(),
            None => backend.handle.synchronize(),
        }
    }

    fn copy(&self, split: &Split, input: &Input) {
        let from = &self.backends[input.source_backend_id];
        let to = &self.backends[split.backend_id];
        let Input { source, copy, .. } = *input;
        if input.is_prefetched
            && let Some(prefetched) = &from.prefetched
        {
            return prefetched.synchronize();
        }
        // The caller may change its inputs as soon as we return, so they cannot be queued.
        if !source.has_flag(ggml_tensor_flag::INPUT) {
            match to.done.get(self.plan.copy_number) {
                Some(done) => to.handle.wait(**done),
                None => to.handle.synchronize(),
            }
            if let Some(callback) = &self.callbacks.copy
                && is_host_weight(input)
                && callback(to.handle, source, copy, split.graph())
            {
                return;
            }
            if to.handle.try_copy_async(from.handle, source, copy) {
                return;
            }
            from.handle.synchronize();
        }
        self.wait_for(to);
        transfer::copy(source, copy);
    }

    /// Queues the reads that the next split needs, ahead of the backend's own work.
    fn prefetch(&self, backend: &SchedBackend, next: &Split) {
        let mut inputs = self.needed(next).filter(|input| input.is_prefetched).peekable();
        let (Some(prefetched), Some(_)) = (&backend.prefetched, inputs.peek()) else { return };
        for input in inputs {
            // SAFETY: the copy lies in host memory that is its own from now until the next split has waited for it.
            unsafe {
                transfer::read_async(
                    backend.handle,
                    input.source,
                    input.copy.data(),
                    Rows::one(0, input.copy.n_bytes()),
                )
            };
        }
        backend.handle.record(**prefetched);
    }
}

/// Computes up to each node that the callback asks to see, and shows it that.
fn compute_observed(backend: Backend, split: &Split, callback: &EvalCallback) -> Status {
    let graph = split.graph();
    let mut start = 0;
    for (index, &node) in graph.nodes().iter().enumerate().filter(|(_, node)| callback(**node, EvalPhase::Before)) {
        backend.compute_nodes(graph, start..index + 1)?;
        start = index + 1;
        if !callback(node, EvalPhase::After) {
            return Ok(());
        }
    }
    match start {
        // The whole graph has an identity, which lets the backend reuse its preparations.
        0 => backend.compute(graph),
        _ => backend.compute_nodes(graph, start..graph.nodes().len()),
    }
}
