//! Computing a plan: for each split, its copies and then its nodes.

use ggml_abi::ggml_tensor_flag;
use ggml_backend::transfer::{self, Rows};
use ggml_backend::{Backend, Buffer, Status};

use super::split::{Input, Plan, Split};
use super::{Callbacks, EvalCallback, Lane, Moment};
use crate::tensor::is_weight;

pub fn run(lanes: &[Lane], plan: &Plan, callbacks: &Callbacks) -> Status {
    let run = Run { lanes, plan, callbacks };
    let mut before: Option<&Split> = None;
    for (index, split) in plan.splits.iter().enumerate() {
        let lane = &lanes[split.lane];
        // The layout may give this split memory that the one before still uses. Copies would have waited for it.
        if let Some(before) = before.filter(|before| before.lane != split.lane && run.needed(split).next().is_none()) {
            run.wait_for(&lanes[before.lane]);
        }
        // Weights come last, so that the copy callback can read the other inputs, such as the chosen experts.
        run.needed(split).filter(|input| !is_host_weight(input)).for_each(|input| run.copy(split, input));
        if let Some(next) = plan.splits.get(index + 1) {
            run.prefetch(lane, next);
        }
        run.needed(split).filter(|input| is_host_weight(input)).for_each(|input| run.copy(split, input));

        // A copy has no way to fail, so its two ends are asked.
        run.needed(split).try_for_each(|input| lanes[input.source_lane].backend.status())?;
        lane.backend.status()?;

        match &callbacks.eval {
            None => lane.backend.compute_async(split.graph())?,
            Some(callback) => compute_observed(lane.backend, split, callback)?,
        }
        if let Some(done) = lane.done.get(plan.copy_number) {
            lane.backend.record(**done);
        }
        before = Some(split);
    }
    Ok(())
}

fn is_host_weight(input: &Input) -> bool {
    is_weight(input.source) && Buffer::of(input.source).is_some_and(Buffer::is_host)
}

struct Run<'a> {
    lanes: &'a [Lane],
    plan: &'a Plan,
    callbacks: &'a Callbacks,
}

impl Run<'_> {
    fn needed(&self, split: &Split) -> impl Iterator<Item = &Input> {
        self.plan.inputs[split.inputs.clone()].iter().filter(|input| input.is_needed)
    }

    /// Waits until a lane is done with this computation's copies of the inputs.
    fn wait_for(&self, lane: &Lane) {
        match lane.done.get(self.plan.copy_number) {
            Some(done) => done.synchronize(),
            None => lane.backend.synchronize(),
        }
    }

    fn copy(&self, split: &Split, input: &Input) {
        let (from, to) = (&self.lanes[input.source_lane], &self.lanes[split.lane]);
        let Input { source, copy, .. } = *input;
        if let Some(prefetched) = from.prefetched.as_ref().filter(|_| input.is_prefetched) {
            return prefetched.synchronize();
        }
        // The caller may change its inputs as soon as we return, so they cannot be queued.
        if !source.has_flag(ggml_tensor_flag::INPUT) {
            match to.done.get(self.plan.copy_number) {
                Some(done) => to.backend.wait(**done),
                None => to.backend.synchronize(),
            }
            let callback = self.callbacks.copy.as_ref().filter(|_| is_host_weight(input));
            if callback.is_some_and(|callback| callback(to.backend, source, copy, split.graph()))
                || to.backend.try_copy_async(from.backend, source, copy)
            {
                return;
            }
            from.backend.synchronize();
        }
        self.wait_for(to);
        transfer::copy(source, copy);
    }

    /// Queues the reads that the next split needs, ahead of the lane's own work.
    fn prefetch(&self, lane: &Lane, next: &Split) {
        let mut inputs = self.needed(next).filter(|input| input.is_prefetched).peekable();
        let (Some(prefetched), Some(_)) = (&lane.prefetched, inputs.peek()) else { return };
        for input in inputs {
            // SAFETY: the copy lies in host memory that is its own from now until the next split has waited for it.
            unsafe {
                transfer::read_async(lane.backend, input.source, input.copy.data(), Rows::one(0, input.copy.n_bytes()))
            };
        }
        lane.backend.record(**prefetched);
    }
}

/// Computes up to each node that the callback asks to see, and shows it that.
fn compute_observed(backend: Backend, split: &Split, callback: &EvalCallback) -> Status {
    let graph = split.graph();
    let mut start = 0;
    for (index, &node) in graph.nodes().iter().enumerate().filter(|(_, node)| callback(**node, Moment::Before)) {
        backend.compute_nodes(graph, start..index + 1)?;
        start = index + 1;
        if !callback(node, Moment::After) {
            return Ok(());
        }
    }
    match start {
        // The whole graph has an identity, which lets the back end reuse its preparations.
        0 => backend.compute(graph),
        _ => backend.compute_nodes(graph, start..graph.nodes().len()),
    }
}
