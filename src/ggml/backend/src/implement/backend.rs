//! Backends and events.

use std::any::Any;
use std::ffi::{CStr, c_char};
use std::ptr;

use ggml_abi::*;

use super::{context, downcast, free_context, is, leak, raw_status};
use crate::exception::catch_status;
use crate::transfer::{self, Rows};
use crate::{Backend, Device, Event, Owned, Status};

/// The defaults suit a backend that has finished each piece of work when the call returns.
pub trait BackendImpl: Any + Send + Sync {
    fn name(&self) -> &CStr;

    /// Computes, or queues, the nodes that have the `COMPUTE` flag.
    fn compute(&self, graph: Graph) -> Status;

    /// Waits for all queued work.
    fn synchronize(&self) {}

    /// Whether any work or transfer that has been waited for was lost. It must not wait, and once true must stay so.
    fn has_failed(&self) -> bool {
        false
    }

    /// # Safety
    /// The bytes stay valid until the backend has been waited for.
    unsafe fn write_async(&self, tensor: Tensor, offset: usize, bytes: *const [u8]) {
        self.synchronize();
        // SAFETY: the bytes stay valid until the backend has been waited for.
        unsafe { transfer::write_rows(tensor, bytes.cast(), Rows::one(offset, bytes.len())) }
    }

    /// # Safety
    /// The bytes stay valid until the backend has been waited for.
    unsafe fn read_async(&self, tensor: Tensor, offset: usize, bytes: *mut [u8]) {
        self.synchronize();
        // SAFETY: the bytes stay valid until the backend has been waited for.
        unsafe { transfer::read_rows(tensor, bytes.cast(), Rows::one(offset, bytes.len())) }
    }

    /// Queues a copy to `dst` after the work of both backends, or returns false.
    fn copy_async(&self, _from: Backend, _src: Tensor, _dst: Tensor) -> bool {
        false
    }

    /// Makes the event stand for the work queued so far.
    fn record(&self, _event: Event) {
        self.synchronize();
    }

    /// Holds back later work until the event has passed.
    fn wait(&self, event: Event) {
        event.synchronize();
    }

    /// Sees a graph before it is allocated. `keep(tensor, until)` saves the tensor's memory from reuse until the
    /// node `until` is computed.
    fn optimize(&self, _graph: Graph, _keep: &mut dyn FnMut(Tensor, Tensor)) {}
}

table! { Backend, BackendImpl, this, backend;
    fn name() -> *const c_char { backend.name().as_ptr() }
    fn compute(graph: Graph) -> CEnum<ggml_status> {
        raw_status(catch_status("compute a graph", || backend.compute(graph)))
    }
    fn synchronize() { backend.synchronize() }
    fn write_async(tensor: Tensor, data: *const u8, offset: usize, size: usize) {
        // SAFETY: the interface makes the same demand of its caller.
        unsafe { backend.write_async(tensor, offset, ptr::slice_from_raw_parts(data, size)) }
    }
    fn read_async(tensor: Tensor, data: *mut u8, offset: usize, size: usize) {
        // SAFETY: the interface keeps the bytes valid until the backend has been waited for.
        unsafe { backend.read_async(tensor, offset, ptr::slice_from_raw_parts_mut(data, size)) }
    }
    fn record(event: Event) { backend.record(event) }
    fn wait(event: Event) { backend.wait(event) }
    fn optimize(graph: Graph, params: &ggml_backend_graph_optimize_params) {
        if let Some(keep) = params.add_alloc_dep {
            // SAFETY: the function is for use during this call, with its own data.
            backend.optimize(graph, &mut |tensor, until| unsafe { keep(params.user_data, tensor.as_ptr(), until.as_ptr()) });
        }
    }
    fn copy_to(from: Backend, src: Tensor, dst: Tensor) -> bool { backend.copy_async(from, src, dst) }
}

extern "C-unwind" fn copy_async(from: Backend, this: Backend, src: Tensor, dst: Tensor) -> bool {
    copy_to(this, from, src, dst)
}

extern "C-unwind" fn free(this: Backend) {
    // SAFETY: `new` made both, and a backend is freed once.
    unsafe { free_context::<dyn BackendImpl>(Box::from_raw(this.as_ptr()).context) }
}

/// A plan is a copy of the graph's struct. A backend that prepares graphs caches that itself, by `uid`.
extern "C" fn plan_create(_: Backend, graph: Graph) -> Box<ggml_cgraph> {
    Box::new(graph.read())
}

extern "C" fn plan_free(_: Backend, _plan: Option<Box<ggml_cgraph>>) {}

impl Backend {
    /// `guid` is the same for all backends of one kind.
    pub fn new(device: Device, guid: &'static ggml_guid, implementation: impl BackendImpl) -> Owned<Self> {
        let iface = ggml_backend_i {
            get_name: entry!(name),
            free: entry!(free),
            set_tensor_async: entry!(write_async),
            get_tensor_async: entry!(read_async),
            cpy_tensor_async: entry!(copy_async),
            synchronize: entry!(synchronize),
            graph_plan_create: entry!(plan_create),
            graph_plan_free: entry!(plan_free),
            graph_plan_compute: entry!(compute),
            graph_compute: entry!(compute),
            event_record: entry!(record),
            event_wait: entry!(wait),
            graph_optimize: entry!(optimize),
            ..Default::default()
        };
        let context = context::<dyn BackendImpl>(Box::new(implementation));
        let backend =
            leak!(Self, ggml_backend { guid: ptr::from_ref(guid).cast_mut(), iface, device: device.as_ptr(), context });
        // SAFETY: nobody else knows of it yet.
        unsafe { Owned::new(backend) }
    }

    fn is_implemented_here(self) -> bool {
        is(field!(self.iface.get_name), name as _)
    }
}

pub trait EventImpl: Any + Send + Sync {
    /// Waits until the work that was last recorded is done.
    fn synchronize(&self);
}

impl Event {
    /// The value from [`DeviceImpl::new_event`](super::DeviceImpl::new_event), if it is a `T`.
    pub fn downcast<T: EventImpl>(&self) -> Option<&T> {
        self.implementation().and_then(|event| downcast(event))
    }

    fn implementation(&self) -> Option<&dyn EventImpl> {
        let context = field!(self.context).cast::<Box<dyn EventImpl>>();
        // SAFETY: our devices put such a box in their events.
        self.device().is_implemented_here().then(|| unsafe { &**context })
    }
}

pub(super) extern "C-unwind" fn event_synchronize(_: Device, event: Event) {
    if let Some(event) = event.implementation() {
        event.synchronize();
    }
}

pub(super) extern "C" fn event_free(_: Device, event: Event) {
    // SAFETY: the device made both, and an event is freed once.
    unsafe { free_context::<dyn EventImpl>(Box::from_raw(event.as_ptr()).context) }
}
