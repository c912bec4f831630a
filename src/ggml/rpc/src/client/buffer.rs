//! Memory on a server.

use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex};

use bytemuck::Zeroable;
use ggml_abi::{Tensor, ggml_op, ggml_type};
use ggml_backend::implement::{BufferImpl, BufferTypeImpl};
use ggml_backend::{Buffer, BufferType, Owned, Status, error};
use ggml_core::alloc::may_take_extra_room;
use ggml_core::tensor::is_weight;
use rustc_hash::FxHashMap;

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::lock;
use crate::protocol::*;

/// Smaller weights are sent faster than they are looked up.
const MIN_CACHED_BYTES: usize = 10 << 20;

/// The server's handle for the buffer that holds a tensor, if that is on this connection.
pub fn handle_of(tensor: Tensor, connection: &Connection) -> Option<u64> {
    let buffer = Buffer::of(tensor)?;
    buffer
        .downcast::<RemoteBuffer>()
        .filter(|remote| std::ptr::eq(&*remote.connection, connection))
        .map(|remote| remote.handle)
}

pub fn id(tensor: Option<Tensor>) -> u64 {
    Tensor::ptr_or_null(tensor).addr() as u64
}

pub fn describe(tensor: Tensor, connection: &Connection) -> Description {
    let raw = tensor.read();
    let buffer = handle_of(tensor, connection);
    Description {
        id: id(Some(tensor)),
        ty: raw.r#type.raw() as u32,
        buffer: buffer.unwrap_or(0),
        ne: raw.ne.map(|len| len as u32),
        nb: raw.nb.map(|stride| stride as u32),
        op: raw.op.raw() as u32,
        op_params: raw.op_params,
        flags: raw.flags,
        src: tensor.src_slots().map(id),
        view_src: id(tensor.view_src()),
        view_offs: raw.view_offs as u64,
        data: buffer.map_or(0, |_| raw.data.addr() as u64),
        name: raw.name.map(|byte| byte.to_ne_bytes()[0]),
        use_count: 0,
    }
}

/// Some devices pad the rows of quantized matrices to 512 elements.
fn may_be_padded(tensor: Tensor) -> bool {
    tensor.ty().is_quantized() && !tensor.ne()[0].is_multiple_of(512) && tensor.view_src().is_none()
}

/// What the room for a tensor depends on.
type Form = (ggml_type, ggml_op, [i32; 16], [usize; 4], [usize; 4]);

pub struct RemoteMemory {
    pub name: CString,
    pub endpoint: Arc<Endpoint>,
    pub device: u32,
    pub alignment: usize,
    pub max_size: usize,
    /// Asking would wait for whatever the server is computing.
    pub known_sizes: Mutex<FxHashMap<Form, usize>>,
}

impl BufferTypeImpl for RemoteMemory {
    fn name(&self) -> &CStr {
        &self.name
    }

    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>> {
        let connection = self.endpoint.connect()?;
        let [handle, granted] = connection.ask::<[u64; 2]>(Allocate { device: self.device, size: size as u64 })?;
        if handle == 0 || granted < size as u64 {
            error!("{this} does not have {size} bytes free");
            return None;
        }
        let base = connection.ask::<u64>(GetBase { buffer: handle })? as usize;
        Some(Buffer::new(this, granted as usize, RemoteBuffer { connection, handle, base }))
    }

    fn alignment(&self) -> usize {
        self.alignment
    }

    fn max_size(&self) -> usize {
        self.max_size
    }

    fn alloc_size(&self, tensor: Tensor) -> usize {
        if !may_be_padded(tensor) && !may_take_extra_room(tensor.op()) {
            return tensor.n_bytes();
        }
        let ask = || {
            let connection = self.endpoint.connect()?;
            let sources = tensor
                .src_slots()
                .map(|source| source.map_or(Description::zeroed(), |source| describe(source, &connection)));
            connection.ask::<u64>(GetAllocSize { device: self.device, tensor: describe(tensor, &connection), sources })
        };
        let form = (tensor.ty(), tensor.op(), tensor.op_params(), tensor.ne(), tensor.nb());
        let known = lock(&self.known_sizes).get(&form).copied();
        let size = known.or_else(|| {
            ask().map(|size| size as usize).inspect(|&size| _ = lock(&self.known_sizes).insert(form, size))
        });
        size.unwrap_or(0).max(tensor.n_bytes())
    }
}

struct RemoteBuffer {
    connection: Arc<Connection>,
    handle: u64,
    base: usize,
}

impl RemoteBuffer {
    fn describe(&self, tensor: Tensor) -> Description {
        describe(tensor, &self.connection)
    }
}

impl BufferImpl for RemoteBuffer {
    fn base(&self) -> *mut u8 {
        std::ptr::without_provenance_mut(self.base)
    }

    fn write(&self, tensor: Tensor, offset: usize, bytes: &[u8]) {
        let keep = self.connection.server_has_cache && bytes.len() > MIN_CACHED_BYTES && is_weight(tensor);
        let tensor = self.describe(tensor);
        let offset = offset as u64;
        if !keep || self.connection.ask::<u8>(SetFromCache { tensor, offset, hash: hash(bytes) }) == Some(0) {
            self.connection.tell(Set { tensor, keep: keep.into(), offset }, bytes);
        }
    }

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]) {
        self.connection
            .ask_into(Get { tensor: self.describe(tensor), offset: offset as u64, size: bytes.len() as u64 }, bytes);
    }

    fn clear(&self, value: u8) {
        self.connection.tell(Clear { buffer: self.handle, value }, &[]);
    }

    fn fill(&self, tensor: Tensor, offset: usize, size: usize, value: u8) {
        self.connection
            .tell(Fill { tensor: self.describe(tensor), offset: offset as u64, size: size as u64, value }, &[]);
    }

    fn init_tensor(&self, tensor: Tensor) -> Status {
        if may_be_padded(tensor) {
            self.connection.tell(InitTensor { tensor: self.describe(tensor) }, &[]);
        }
        Ok(())
    }

    fn copy(&self, src: Tensor, dst: Tensor) -> bool {
        handle_of(src, &self.connection).is_some()
            && self.connection.ask::<u8>(CopyTensor { src: self.describe(src), dst: self.describe(dst) }) != Some(0)
    }

    fn synchronize(&self) -> Status {
        self.connection.confirm()
    }
}

impl Drop for RemoteBuffer {
    fn drop(&mut self) {
        // A server may drop all its graphs with any buffer.
        let Some(mut graphs) = self.connection.graphs() else { return };
        for is_usable in graphs.values_mut().flat_map(|graphs| graphs.values_mut()) {
            *is_usable = false;
        }
        self.connection.tell(Free { buffer: self.handle }, &[]);
        self.connection.wait(u64::MAX);
    }
}
