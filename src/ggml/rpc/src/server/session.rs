//! One client's requests. Nothing in them is trusted: an error closes this connection and frees what it held.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytemuck::Pod;
use ggml_abi::{GGML_MAX_SRC, RPC_PROTO_MAJOR_VERSION, RPC_PROTO_MINOR_VERSION, RPC_PROTO_PATCH_VERSION, Tensor};
use ggml_backend::{Aliased, Backend, Buffer, BufferType, transfer, warn};
use ggml_core::{Context, TENSOR_OVERHEAD};
use rustc_hash::FxHashMap;

use super::graph::StoredGraph;
use super::memory::{Memory, check_range};
use super::operands::check_node;
use super::{Server, cache};
use crate::protocol::{self, *};

/// About 900,000 tensors.
const MAX_GRAPH_BYTES: u64 = 256 << 20;
/// Tensor data passes through memory in pieces of this size.
const PIECE_BYTES: usize = 4 << 20;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

struct Queue {
    backend: Aliased<Backend>,
    /// By the client's `uid`. `None` once a buffer that the graph uses is freed.
    graphs: FxHashMap<u64, Option<StoredGraph>>,
}

pub struct Session<'a> {
    server: &'a Server,
    reader: BufReader<TcpStream>,
    writer: BufWriter<TcpStream>,
    /// What is left of the current request.
    unread: u64,
    queues: Vec<Queue>,
    memory: Memory,
    /// Holds the tensors of the current request.
    scratch: Aliased<Context>,
    piece: Vec<u8>,
}

impl<'a> Session<'a> {
    /// Exchanges greetings. `None` if the client leaves without a word.
    pub fn start(server: &'a Server, stream: TcpStream) -> io::Result<Option<Self>> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let scratch = Context::new((1 + GGML_MAX_SRC) * TENSOR_OVERHEAD, true).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut session = Self {
            server,
            reader: BufReader::with_capacity(1 << 16, stream.try_clone()?),
            writer: BufWriter::new(stream),
            unread: 0,
            queues: Vec::new(),
            memory: Memory::default(),
            // SAFETY: the tensors in it last only for one request.
            scratch: unsafe { scratch.aliased() },
            piece: Vec::new(),
        };
        match session.next_command()? {
            None => return Ok(None),
            Some(Hello::COMMAND) => session.request::<Hello>()?,
            Some(_) => return Err(invalid("it did not start with a greeting")),
        };
        let queue = |&device| Ok(Queue { backend: server.open_backend(device)?, graphs: FxHashMap::default() });
        session.queues = server.devices.iter().map(queue).collect::<io::Result<_>>()?;
        session.reply(Greeting {
            major: RPC_PROTO_MAJOR_VERSION,
            minor: RPC_PROTO_MINOR_VERSION,
            patch: RPC_PROTO_PATCH_VERSION,
            flags: if server.cache.is_some() { HAS_CACHE } else { 0 },
            transports: [0; 24],
        })?;
        session.reader.get_ref().set_read_timeout(None)?;
        Ok(Some(session))
    }

    pub fn run(mut self) -> io::Result<()> {
        while let Some(command) = self.next_command()? {
            // SAFETY: the last request is done with its tensors.
            unsafe { self.scratch.reset() };
            self.serve(command)?;
        }
        Ok(())
    }

    fn next_command(&mut self) -> io::Result<Option<u8>> {
        if self.reader.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let command = protocol::read(&mut self.reader)?;
        self.unread = protocol::read(&mut self.reader)?;
        Ok(Some(command))
    }

    /// The start of the request.
    fn head<R: Request>(&mut self) -> io::Result<R> {
        self.unread =
            self.unread.checked_sub(size_of::<R>() as u64).ok_or_else(|| invalid("a request is too short"))?;
        protocol::read(&mut self.reader)
    }

    /// All of the request.
    fn request<R: Request>(&mut self) -> io::Result<R> {
        let request = self.head()?;
        if self.unread == 0 { Ok(request) } else { Err(invalid("a request is too long")) }
    }

    /// The rest of the request. Memory grows only with the bytes that really arrive.
    fn rest(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let len = self.reader.by_ref().take(self.unread).read_to_end(&mut bytes)?;
        if len as u64 == self.unread { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    /// A client takes any reply to mean that its earlier requests were done, so none is sent once a device has failed.
    fn reply<T: Pod>(&mut self, value: T) -> io::Result<()> {
        self.queues.iter().try_for_each(|queue| queue.backend.status()).map_err(failed)?;
        self.writer.write_all(&(size_of::<T>() as u64).to_ne_bytes())?;
        self.writer.write_all(bytemuck::bytes_of(&value))?;
        self.writer.flush()
    }

    fn queue(&mut self, device: u32) -> io::Result<&mut Queue> {
        self.queues.get_mut(device as usize).ok_or_else(|| invalid(format!("there is no device {device}")))
    }

    fn memory_of(&mut self, device: u32) -> io::Result<BufferType> {
        Ok(self.queue(device)?.backend.device().buffer_type())
    }

    fn synchronize(&self) {
        for queue in self.queues.iter() {
            queue.backend.synchronize();
        }
    }

    /// A tensor that has these bytes, once nothing computes any more.
    fn tensor(&self, description: Description, offset: u64, len: u64) -> io::Result<Tensor> {
        let tensor = self.memory.tensor(*self.scratch, &description)?;
        check_range(tensor, offset, len)?;
        self.synchronize();
        Ok(tensor)
    }

    fn serve(&mut self, command: u8) -> io::Result<()> {
        match command {
            CountDevices::COMMAND => self.request::<CountDevices>().and_then(|_| self.reply(self.queues.len() as u32)),
            GetMemory::COMMAND => {
                let GetMemory { device } = self.request()?;
                let (free, total) = self.queue(device)?.backend.device().memory();
                self.reply([free as u64, total as u64])
            }
            GetAlignment::COMMAND => {
                let GetAlignment { device } = self.request()?;
                self.memory_of(device).and_then(|memory| self.reply(memory.alignment() as u64))
            }
            GetMaxSize::COMMAND => {
                let GetMaxSize { device } = self.request()?;
                self.memory_of(device).and_then(|memory| self.reply(memory.max_size() as u64))
            }
            GetAllocSize::COMMAND => {
                self.request().and_then(|request| self.alloc_size(request)).and_then(|size| self.reply(size))
            }
            Allocate::COMMAND => {
                let Allocate { device, size } = self.request()?;
                let device = self.queue(device)?.backend.device();
                let granted = self.memory.allocate(device, size);
                self.reply(granted.unwrap_or_default())
            }
            GetBase::COMMAND => {
                let GetBase { buffer } = self.request()?;
                self.memory.buffer(buffer).and_then(|_| self.reply(buffer))
            }
            Free::COMMAND => self.request().and_then(|Free { buffer }| self.free(buffer)),
            Clear::COMMAND => {
                let Clear { buffer, value } = self.request()?;
                self.synchronize();
                self.memory.buffer(buffer).map(|buffer| buffer.clear(value))
            }
            InitTensor::COMMAND => self.request().and_then(|InitTensor { tensor }| self.init_tensor(tensor)),
            Fill::COMMAND => {
                let Fill { tensor, offset, size, value } = self.request()?;
                self.tensor(tensor, offset, size)
                    .map(|tensor| transfer::fill(tensor, offset as usize, size as usize, value))
            }
            Set::COMMAND => self.head().and_then(|request| self.set(request)),
            SetFromCache::COMMAND => {
                let SetFromCache { tensor, offset, hash } = self.request()?;
                let cached = self.server.cache.as_ref().and_then(|folder| cache::load(folder, hash));
                if let Some(bytes) = &cached {
                    transfer::write(self.tensor(tensor, offset, bytes.len() as u64)?, offset as usize, bytes);
                }
                self.reply(u8::from(cached.is_some()))
            }
            SetRows::COMMAND => self.head().and_then(|request| self.set_rows(request)),
            Get::COMMAND => {
                let Get { tensor, offset, size } = self.request()?;
                self.get_rows(GetRows { tensor, offset, size, count: 1, stride: 0 })
            }
            GetRows::COMMAND => self.request().and_then(|request| self.get_rows(request)),
            CopyTensor::COMMAND => {
                let CopyTensor { src, dst } = self.request()?;
                let src = self.tensor(src, 0, 0)?;
                let dst = self.tensor(dst, 0, 0)?;
                let apart =
                    src.buffer() != dst.buffer() || src.data().addr().abs_diff(dst.data().addr()) >= src.n_bytes();
                self.reply(u8::from(src.same_layout(dst) && (src.is_empty() || apart && transfer::try_copy(src, dst))))
            }
            Compute::COMMAND => self.head().and_then(|request| self.compute(request)),
            Recompute::COMMAND => {
                let Recompute { device, uid } = self.request()?;
                let Queue { backend, graphs } = self.queue(device)?;
                let stored = graphs
                    .get(&uid)
                    .and_then(Option::as_ref)
                    .ok_or_else(|| invalid(format!("there is no graph {uid}")))?;
                backend.compute_async(stored.graph).map_err(failed)
            }
            // The client then adds tensors up itself, and this server never connects to anything.
            JoinGroup::COMMAND => self.request::<JoinGroup>().and_then(|_| self.reply(0u8)),
            LeaveGroup::COMMAND => self.request::<LeaveGroup>().map(drop),
            _ => Err(invalid(format!("there is no command {command}"))),
        }
    }

    fn alloc_size(&mut self, GetAllocSize { device, tensor, sources }: GetAllocSize) -> io::Result<u64> {
        let node = self.memory.tensor(*self.scratch, &tensor)?;
        for (index, source) in sources.iter().enumerate().filter(|(_, source)| source.id != 0) {
            node.set_src(index, Some(self.memory.tensor(*self.scratch, source)?));
        }
        let memory = self.memory_of(device)?;
        let is_sound = node.op().is_empty() || check_node(node).is_ok();
        Ok(if is_sound { memory.alloc_size(node) } else { node.n_bytes() } as u64)
    }

    fn free(&mut self, buffer: u64) -> io::Result<()> {
        self.memory.buffer(buffer)?;
        self.synchronize();
        for stored in self.queues.iter_mut().flat_map(|queue| queue.graphs.values_mut()) {
            stored.take_if(|stored| stored.buffers.contains(&buffer));
        }
        self.memory.free(buffer);
        Ok(())
    }

    fn init_tensor(&mut self, description: Description) -> io::Result<()> {
        let tensor = self.tensor(Description { op: 0, ..description }, 0, 0)?;
        let buffer = Buffer::of(tensor).expect("the tensor has memory");
        // The device may clear padding behind the tensor.
        if tensor.data().addr() - buffer.base().addr() + buffer.buffer_type().alloc_size(tensor) > buffer.size() {
            return Err(invalid(format!("{tensor:?} has no room for its padding")));
        }
        buffer.init_tensor(tensor).map_err(failed)?;
        if tensor.extra().is_null() { Ok(()) } else { Err(io::Error::other("the device keeps state in its tensors")) }
    }

    fn set(&mut self, Set { tensor, keep, offset }: Set) -> io::Result<()> {
        let cache = if keep != 0 { self.server.cache.as_ref() } else { None };
        let Some(folder) = cache else {
            return self.set_rows(SetRows { tensor, offset, size: self.unread, count: 1, stride: 0 });
        };
        let tensor = self.tensor(tensor, offset, self.unread)?;
        let bytes = self.rest()?;
        transfer::write(tensor, offset as usize, &bytes);
        cache::store(folder, &bytes).unwrap_or_else(|cause| warn!("cannot write to {}: {cause}", folder.display()));
        Ok(())
    }

    fn set_rows(&mut self, SetRows { tensor, offset, size, count, stride }: SetRows) -> io::Result<()> {
        if size.checked_mul(count) != Some(self.unread) {
            return Err(invalid("a request's length does not match its rows"));
        }
        let tensor = self.tensor(tensor, offset, span(size, count, stride)?)?;
        for (start, len) in pieces(offset, size, count, stride) {
            self.piece.resize(self.piece.len().max(len), 0);
            self.reader.read_exact(&mut self.piece[..len])?;
            transfer::write(tensor, start, &self.piece[..len]);
        }
        Ok(())
    }

    fn get_rows(&mut self, GetRows { tensor, offset, size, count, stride }: GetRows) -> io::Result<()> {
        let tensor = self.tensor(tensor, offset, span(size, count, stride)?)?;
        self.writer.write_all(&(size * count).to_ne_bytes())?;
        for (start, len) in pieces(offset, size, count, stride) {
            self.piece.resize(self.piece.len().max(len), 0);
            transfer::read(tensor, start, &mut self.piece[..len]);
            Buffer::of(tensor).map_or(Ok(()), Buffer::synchronize).map_err(failed)?;
            self.writer.write_all(&self.piece[..len])?;
        }
        self.writer.flush()
    }

    fn compute(&mut self, Compute { device, uid, n_nodes }: Compute) -> io::Result<()> {
        if self.unread > MAX_GRAPH_BYTES {
            return Err(invalid(format!("a graph of {} bytes is over the limit of {MAX_GRAPH_BYTES}", self.unread)));
        }
        let target = self.queue(device)?.backend.device();
        let stored = StoredGraph::decode(&self.rest()?, n_nodes as usize, &self.memory, target)?;
        let Queue { backend, graphs } = self.queue(device)?;
        if uid == 0 {
            return backend.compute(stored.graph).map_err(failed);
        }
        // Queued work may still read the graphs that go.
        if graphs.len() >= MAX_CACHED_GRAPHS || graphs.contains_key(&uid) {
            backend.synchronize();
        }
        if graphs.len() >= MAX_CACHED_GRAPHS {
            graphs.clear();
        }
        let graph = stored.graph;
        graphs.insert(uid, Some(stored));
        backend.compute_async(graph).map_err(failed)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.synchronize();
    }
}

fn failed(status: ggml_abi::ggml_status) -> io::Error {
    io::Error::other(format!("the device answered {status:?}"))
}

/// The bytes from the start of the first row to the end of the last. Rows must not overlap.
fn span(size: u64, count: u64, stride: u64) -> io::Result<u64> {
    let span = count.checked_sub(1).and_then(|steps| steps.checked_mul(stride)?.checked_add(size));
    if count == 1 || (1..=stride).contains(&size) { span } else { None }
        .ok_or_else(|| invalid("rows overlap or are out of range"))
}

/// The offset and length of each piece of some rows that have been checked.
fn pieces(offset: u64, size: u64, count: u64, stride: u64) -> impl Iterator<Item = (usize, usize)> {
    let starts = (0..count).map(move |row| (offset + row * stride) as usize);
    let size = size as usize;
    starts.flat_map(move |start| {
        (0..size).step_by(PIECE_BYTES).map(move |done| (start + done, PIECE_BYTES.min(size - done)))
    })
}
