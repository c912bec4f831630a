//! Backends and events.

use std::ffi::{CStr, c_void};
use std::fmt;

use ggml_abi::*;

use super::{Device, Free, Status, status, text};
use crate::abort;
use crate::exception::{MayThrow, catch_logged};

handle! {
    /// A backend: a queue of work on a device.
    pub struct Backend(ggml_backend);
}

impl Backend {
    pub fn name(&self) -> &CStr {
        text(self, call!(self.get_name()))
    }

    pub fn guid(self) -> ggml_guid_t {
        field!(self.guid)
    }

    pub fn device(self) -> Device {
        adopt!(Device, field!(self.device)).unwrap_or_else(|| abort!("the backend {self} has no device"))
    }

    /// Waits for all queued work.
    pub fn synchronize(self) {
        try_call!(self.synchronize());
    }

    /// Queues a graph.
    pub fn compute_async(self, graph: Graph) -> Status {
        status(call!(self.graph_compute(graph.as_ptr())))
    }

    pub fn compute(self, graph: Graph) -> Status {
        let result = self.compute_async(graph);
        self.synchronize();
        result.and_then(|()| self.status())
    }

    /// Computes some of a graph's nodes, and waits for them.
    pub fn compute_nodes(self, graph: Graph, nodes: std::ops::Range<usize>) -> Status {
        // The view lives until the work is done.
        let mut view = graph.view(nodes);
        let result = status(call!(self.graph_compute(&mut view)));
        self.synchronize();
        result.and_then(|()| self.status())
    }

    pub fn create_plan(self, graph: Graph) -> ggml_backend_graph_plan_t {
        call!(self.graph_plan_create(graph.as_ptr()))
    }

    /// # Safety
    /// The plan must be a live one of this backend, whose graph is still valid.
    pub unsafe fn compute_plan(self, plan: ggml_backend_graph_plan_t) -> Status {
        status(call!(self.graph_plan_compute(plan)))
    }

    /// # Safety
    /// The plan must be a live one of this backend.
    pub unsafe fn free_plan(self, plan: ggml_backend_graph_plan_t) {
        call!(self.graph_plan_free(plan));
    }

    /// Lets the backend reorder a graph. It calls `keep(tensor, until)` for memory that must last longer than usual.
    pub fn optimize<F: FnMut(Tensor, Tensor)>(self, graph: Graph, mut keep: F) {
        unsafe extern "C" fn forward<F: FnMut(Tensor, Tensor)>(
            keep: *mut c_void,
            tensor: *mut ggml_tensor,
            until: *mut ggml_tensor,
        ) {
            if let (Some(tensor), Some(until)) = (adopt!(Tensor, tensor), adopt!(Tensor, until)) {
                // SAFETY: the backend calls this during `optimize`, with the pointer that it was given.
                unsafe { (*keep.cast::<F>())(tensor, until) }
            }
        }
        let mut params =
            ggml_backend_graph_optimize_params { add_alloc_dep: Some(forward::<F>), user_data: (&raw mut keep).cast() };
        try_call!(self.graph_optimize(graph.as_ptr(), &mut params));
    }

    /// Makes the event stand for the work queued so far.
    pub fn record(self, event: Event) {
        call!(self.event_record(event.as_ptr()));
    }

    /// Holds back later work until the event has passed.
    pub fn wait(self, event: Event) {
        call!(self.event_wait(event.as_ptr()));
    }

    /// Whether reads are queued, and not done on the spot.
    pub fn reads_async(self) -> bool {
        field!(self.iface.get_tensor_async).is_some()
    }

    /// Queues a copy to this backend after the work of both, if it knows how.
    pub fn try_copy_async(self, from: Backend, src: Tensor, dst: Tensor) -> bool {
        // SAFETY: all four handles are valid.
        field!(self.iface.cpy_tensor_async)
            .is_some_and(|copy| unsafe { copy.may_throw()(from.as_ptr(), self.as_ptr(), src.as_ptr(), dst.as_ptr()) })
    }
}

impl Free for Backend {
    unsafe fn free(self) {
        catch_logged("free a backend", || call!(self.free()));
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().to_string_lossy().fmt(formatter)
    }
}

handle! {
    /// An event: a point in a backend's queue.
    pub struct Event(ggml_backend_event);
}

impl Event {
    pub fn device(self) -> Device {
        adopt!(Device, field!(self.device)).unwrap_or_else(|| abort!("an event has no device"))
    }

    /// Waits until the event has passed.
    pub fn synchronize(self) {
        let device = self.device();
        call!(device.event_synchronize(self.as_ptr()));
    }
}

impl Free for Event {
    unsafe fn free(self) {
        let device = self.device();
        catch_logged("free an event", || call!(device.event_free(self.as_ptr())));
    }
}
