//! Running plans.

use std::ffi::{CStr, CString};
use std::sync::Mutex;

use ggml_abi::{Graph, ggml_status};
use ggml_backend::implement::BackendImpl;
use ggml_backend::{Aliased, Backend, Buffer, Status, transfer};

use crate::lock;
use crate::plan::{self, Plan, ScratchTensor, Span, Step};
use crate::sharding::Sharding;

/// A graph whose experts stay on the host has a split for each layer.
const MAX_PLANS: usize = 256;

/// The backends that a meta backend works with. `None` for any other.
pub fn members_of(backend: Backend) -> Option<Vec<Backend>> {
    backend.downcast::<MetaBackend>().map(|meta| meta.members.iter().map(|member| **member).collect())
}

#[derive(Default)]
struct Prepared {
    /// The newest last.
    plans: Vec<Plan>,
    /// On each device, for what must be gathered.
    scratch: Vec<Aliased<Buffer>>,
}

// SAFETY: a plan's tensor structs are reached only through it and its backend's queue.
unsafe impl Send for Prepared {}

pub struct MetaBackend {
    name: CString,
    prepared: Mutex<Prepared>,
    members: Vec<Aliased<Backend>>,
}

impl MetaBackend {
    pub fn new(name: CString, members: Vec<Aliased<Backend>>) -> Self {
        Self { name, prepared: Mutex::default(), members }
    }

    fn prepare(&self, graph: Graph, prepared: &mut Prepared) -> Result<usize, ggml_status> {
        let Prepared { plans, scratch } = prepared;
        let still_holds = |plan: &Plan| plan.assumed.iter().all(|(owner, sharding)| owner.sharding() == *sharding);
        if let Some(index) =
            plans.iter().rposition(|plan| graph.uid() != 0 && plan.uid == graph.uid() && still_holds(plan))
        {
            return Ok(index);
        }
        let plan = plan::make(graph, self.members.len()).ok_or(ggml_status::FAILED)?;
        let needs_scratch = plan.scratch_bytes > scratch.first().map_or(0, |buffer| buffer.size());
        if needs_scratch || plans.len() >= MAX_PLANS {
            // Queued work may still use the plans and the scratch memory that are dropped.
            self.synchronize();
            plans.drain(..if needs_scratch { plans.len() } else { MAX_PLANS / 2 });
        }
        if needs_scratch {
            scratch.clear();
            let buffers = self.members.iter().map(|member| member.device().buffer_type().alloc(plan.scratch_bytes));
            // SAFETY: only plans have tensors in these buffers, and the plans are dropped first.
            let buffers = buffers.map(|buffer| Some(unsafe { buffer?.aliased() }));
            *scratch = buffers.collect::<Option<_>>().ok_or(ggml_status::ALLOC_FAILED)?;
        }
        for &ScratchTensor { tensor, device, offset } in &plan.in_scratch {
            // SAFETY: the buffer has room for the plan, and is replaced only together with all plans.
            unsafe { tensor.set_storage(scratch[device].as_ptr(), scratch[device].base().wrapping_add(offset)) };
        }
        plans.push(plan);
        Ok(plans.len() - 1)
    }

    /// A span's bytes, added up or put together, once the devices have computed them.
    fn fetch(&self, span: &Span) -> Vec<u8> {
        self.synchronize();
        let mut bytes = vec![0; span.len];
        span.owner.read(&span.sharding, span.offset, &mut bytes);
        bytes
    }

    fn run(&self, step: &Step) -> Status {
        match step {
            Step::Compute(graphs) => {
                for (member, graph) in self.members.iter().zip(graphs) {
                    if let Some(local) = graph {
                        member.compute_async(local.graph)?;
                    }
                }
            }
            Step::AllReduce(span) => span.owner.write(&Sharding::Mirrored, span.offset, &self.fetch(span)),
            Step::AllGather(span, copies) => {
                let bytes = self.fetch(span);
                for &copy in copies.iter() {
                    transfer::write(copy, 0, &bytes);
                }
            }
            Step::Scatter(span, copy) => {
                self.synchronize();
                let mut bytes = vec![0; span.len];
                transfer::read(*copy, 0, &mut bytes);
                span.owner.write(&span.sharding, span.offset, &bytes);
            }
        }
        Ok(())
    }
}

impl BackendImpl for MetaBackend {
    fn name(&self) -> &CStr {
        &self.name
    }

    fn compute(&self, graph: Graph) -> Status {
        let mut prepared = lock(&self.prepared);
        let index = self.prepare(graph, &mut prepared)?;
        let plan = &prepared.plans[index];
        for (owner, sharding) in plan.produced.iter() {
            owner.set_sharding(sharding);
        }
        for step in &plan.steps {
            self.run(step)?;
            if self.has_failed() {
                return Err(ggml_status::FAILED);
            }
        }
        Ok(())
    }

    fn synchronize(&self) {
        for member in self.members.iter() {
            member.synchronize();
        }
    }

    fn has_failed(&self) -> bool {
        self.members.iter().any(|member| member.has_failed())
    }
}

impl Drop for MetaBackend {
    fn drop(&mut self) {
        self.synchronize();
    }
}
