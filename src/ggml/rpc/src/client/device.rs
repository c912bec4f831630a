//! A server's device, and queues of work on it.

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use ggml_abi::{Graph, Tensor, ggml_backend_dev_caps, ggml_backend_dev_type, ggml_guid, ggml_op, ggml_tensor_flag};
use ggml_backend::implement::{BackendImpl, DeviceImpl, EventImpl};
use ggml_backend::transfer::{self, Rows};
use ggml_backend::{Backend, BufferType, Device, Event, Owned, Status};

use super::buffer::{RemoteMemory, describe, handle_of};
use super::connection::Connection;
use super::endpoint::Endpoint;
use super::{c_string, graph};
use crate::protocol::{Get, GetAlignment, GetMaxSize, GetMemory};

static GUID: ggml_guid = *b"guanaco RPC 10.0";

/// Whether a backend works on a server's device.
pub fn is_remote(backend: Backend) -> bool {
    backend.downcast::<RemoteBackend>().is_some()
}

pub struct RemoteDevice {
    name: CString,
    description: CString,
    endpoint: Arc<Endpoint>,
    /// Among the server's devices.
    index: u32,
    alignment: usize,
    max_size: usize,
    memory: OnceLock<BufferType>,
}

impl RemoteDevice {
    /// `number` counts the devices of all servers.
    pub fn new(endpoint: &Arc<Endpoint>, connection: &Connection, index: u32, number: usize) -> Option<Self> {
        Some(Self {
            name: c_string(format!("RPC{number}")),
            description: c_string(endpoint.address.clone()),
            endpoint: endpoint.clone(),
            index,
            alignment: connection.ask::<u64>(GetAlignment { device: index })?.max(1) as usize,
            max_size: connection.ask::<u64>(GetMaxSize { device: index })? as usize,
            memory: OnceLock::new(),
        })
    }

    fn full_name(&self) -> CString {
        c_string(format!("RPC{}[{}]", self.index, self.endpoint.address))
    }
}

impl DeviceImpl for RemoteDevice {
    fn name(&self) -> &CStr {
        &self.name
    }

    fn description(&self) -> &CStr {
        &self.description
    }

    fn memory(&self) -> (usize, usize) {
        let reply =
            self.endpoint.connect().and_then(|connection| connection.ask::<[u64; 2]>(GetMemory { device: self.index }));
        reply.unwrap_or_default().map(|bytes| bytes as usize).into()
    }

    /// The protocol does not say. What matters is that it has memory of its own.
    fn kind(&self) -> ggml_backend_dev_type {
        ggml_backend_dev_type::GPU
    }

    fn capabilities(&self) -> ggml_backend_dev_caps {
        ggml_backend_dev_caps { r#async: true, events: true, mmap_support: true, ..Default::default() }
    }

    fn init(&self, this: Device, _: Option<&CStr>) -> Option<Owned<Backend>> {
        Some(Backend::new(
            this,
            &GUID,
            RemoteBackend { name: self.full_name(), connection: self.endpoint.connect()?, device: self.index },
        ))
    }

    fn buffer_type(&self, this: Device) -> BufferType {
        *self.memory.get_or_init(|| {
            let Self { index: device, alignment, max_size, .. } = *self;
            let name = self.full_name();
            let endpoint = self.endpoint.clone();
            let known_sizes = Mutex::default();
            BufferType::new(Some(this), RemoteMemory { name, endpoint, device, alignment, max_size, known_sizes })
        })
    }

    /// The protocol cannot ask, so all is taken to work that does not call a function of this process.
    fn supports(&self, node: Tensor) -> bool {
        !matches!(node.op(), ggml_op::MAP_CUSTOM1 | ggml_op::MAP_CUSTOM2 | ggml_op::MAP_CUSTOM3 | ggml_op::CUSTOM)
    }

    fn can_use(&self, this: Device, memory: BufferType) -> bool {
        memory.device() == Some(this)
    }

    fn new_event(&self) -> Option<Box<dyn EventImpl>> {
        Some(Box::new(RemoteEvent { connection: self.endpoint.connect()?, ticket: AtomicU64::new(0) }))
    }
}

/// The server does everything in order, so only replies ever have to be waited for.
struct RemoteBackend {
    name: CString,
    connection: Arc<Connection>,
    device: u32,
}

impl RemoteBackend {
    fn own<'a>(&self, event: &'a Event) -> Option<&'a RemoteEvent> {
        event.downcast::<RemoteEvent>().filter(|event| Arc::ptr_eq(&event.connection, &self.connection))
    }
}

impl BackendImpl for RemoteBackend {
    fn name(&self) -> &CStr {
        &self.name
    }

    fn compute(&self, graph: Graph) -> Status {
        graph::send(graph, &self.connection, self.device)?;
        // A caller that does not ask whether its reads failed has no later chance to learn that there is no result.
        let has_results = graph.nodes().iter().any(|node| node.has_flag(ggml_tensor_flag::OUTPUT) && !node.is_empty());
        if has_results {
            self.connection.confirm()?;
        }
        Ok(())
    }

    fn synchronize(&self) {
        self.connection.wait(self.connection.ticket());
    }

    fn has_failed(&self) -> bool {
        self.connection.has_failed()
    }

    unsafe fn write_async(&self, tensor: Tensor, offset: usize, bytes: *const [u8]) {
        // SAFETY: the bytes are valid during this call, which copies them.
        unsafe { transfer::write_rows(tensor, bytes.cast(), Rows::one(offset, bytes.len())) }
    }

    unsafe fn read_async(&self, tensor: Tensor, offset: usize, bytes: *mut [u8]) {
        let request =
            Get { tensor: describe(tensor, &self.connection), offset: offset as u64, size: bytes.len() as u64 };
        // `compute` has already waited for an output. Reading that at once lets the call that made it report a loss.
        let is_queued = handle_of(tensor, &self.connection).is_some() && !tensor.has_flag(ggml_tensor_flag::OUTPUT);
        // SAFETY: the caller keeps the bytes valid until it has waited for the backend.
        unsafe {
            if is_queued {
                self.connection.ask_later(request, bytes);
            } else {
                transfer::read_rows(tensor, bytes.cast(), Rows::one(offset, bytes.len()));
            }
        }
    }

    fn record(&self, event: Event) {
        match self.own(&event) {
            Some(event) => event.ticket.store(self.connection.ticket(), Ordering::Relaxed),
            None => self.synchronize(),
        }
    }

    fn wait(&self, event: Event) {
        if self.own(&event).is_none() {
            event.synchronize();
        }
    }
}

impl Drop for RemoteBackend {
    fn drop(&mut self) {
        self.synchronize();
    }
}

struct RemoteEvent {
    connection: Arc<Connection>,
    ticket: AtomicU64,
}

impl EventImpl for RemoteEvent {
    fn synchronize(&self) {
        self.connection.wait(self.ticket.load(Ordering::Relaxed));
    }
}
