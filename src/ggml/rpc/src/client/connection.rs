//! One TCP connection. Requests are queued, and replies are collected only when they are needed.
//!
//! The first failure is logged and ends the connection for good, since the server frees what it held. In a forked
//! child, the parent's connections have failed.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Read, Write};
use std::process;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use bytemuck::Pod;
use ggml_abi::{RPC_PROTO_MAJOR_VERSION, RPC_PROTO_MINOR_VERSION, ggml_status};
use ggml_backend::{Status, error};
use rustc_hash::FxHashMap;

use super::endpoint::{SharedStall, Stall};
use super::lock;
use super::socket::Socket;
use crate::protocol::{self, CountDevices, Greeting, HAS_CACHE, Hello, Request, invalid};

/// A server that waits for us to take its replies reads no requests. This much fits in the sockets' buffers.
const MAX_UNREAD_BYTES: usize = 32 << 10;

/// Where a reply is to go.
struct Destination(*mut [u8]);

// SAFETY: whoever asked for the reply leaves that memory alone until it has arrived.
unsafe impl Send for Destination {}

impl Destination {
    /// Stands in for a lost reply with what reads as NaN, for a caller that does not ask whether the read failed.
    fn fill_with_nan(self) {
        // SAFETY: the promise made to `ask_later`.
        unsafe { (*self.0).fill(0xff) }
    }
}

struct Wire {
    socket: BufWriter<Socket>,
    awaited: VecDeque<Destination>,
    /// The replies that have arrived, or never will.
    n_settled: u64,
    /// Whether the last request has no reply, so that nothing will show that the server has done it.
    is_unconfirmed: bool,
}

impl Wire {
    fn write<R: Request>(&mut self, request: R, payload: &[u8]) -> io::Result<()> {
        if self.awaited.iter().map(|destination| destination.0.len() + 8).sum::<usize>() > MAX_UNREAD_BYTES {
            self.collect(u64::MAX)?;
        }
        let len = (size_of::<R>() + payload.len()) as u64;
        [&[R::COMMAND][..], &len.to_ne_bytes(), bytemuck::bytes_of(&request), payload]
            .into_iter()
            .try_for_each(|part| self.socket.write_all(part))
    }

    /// Sends what is queued, and reads replies until `count` have arrived in all or none is awaited.
    fn collect(&mut self, count: u64) -> io::Result<()> {
        self.socket.flush()?;
        while self.n_settled < count
            && let Some(&Destination(destination)) = self.awaited.front()
        {
            if protocol::read::<u64>(self.socket.get_mut())? != destination.len() as u64 {
                return Err(invalid("a reply has the wrong length"));
            }
            // SAFETY: the promise made to `ask_later`.
            self.socket.get_mut().read_exact(unsafe { &mut *destination })?;
            self.awaited.pop_front();
            self.n_settled += 1;
        }
        Ok(())
    }

    fn abandon(&mut self) {
        self.socket.get_ref().shutdown();
        self.n_settled += self.awaited.len() as u64;
        for reply in self.awaited.drain(..) {
            reply.fill_with_nan();
        }
    }
}

/// For each device, the graphs that take a place on the server, and whether it can still compute them.
type Graphs = FxHashMap<u32, FxHashMap<u64, bool>>;

pub struct Connection {
    address: String,
    pub server_has_cache: bool,
    wire: Mutex<Wire>,
    graphs: Mutex<Graphs>,
    has_failed: AtomicBool,
    stall: SharedStall,
    /// The process that connected. In any other, the locks may be held by threads that do not exist there.
    owner: u32,
}

impl Connection {
    /// Exchanges greetings within the socket's own timeout. After that, the server may be silent for `timeout`.
    pub fn open(address: &str, socket: Socket, timeout: Duration, stall: SharedStall) -> io::Result<Self> {
        let socket = BufWriter::with_capacity(1 << 16, socket);
        let mut wire = Wire { socket, awaited: VecDeque::new(), n_settled: 0, is_unconfirmed: false };
        wire.write(Hello { transports: [0; 24] }, &[])?;
        wire.socket.flush()?;
        let socket = wire.socket.get_mut();
        if protocol::read::<u64>(&mut *socket)? != size_of::<Greeting>() as u64 {
            return Err(invalid("it speaks another protocol"));
        }
        let Greeting { major, minor, flags, .. } = protocol::read(&mut *socket)?;
        if (major, minor) != (RPC_PROTO_MAJOR_VERSION, RPC_PROTO_MINOR_VERSION) {
            let ours = format!("{RPC_PROTO_MAJOR_VERSION}.{RPC_PROTO_MINOR_VERSION}");
            return Err(invalid(format!("it speaks protocol {major}.{minor}, and this library {ours}")));
        }
        socket.timeout = timeout;
        Ok(Self {
            address: address.to_owned(),
            server_has_cache: flags & HAS_CACHE != 0,
            wire: wire.into(),
            graphs: Mutex::default(),
            has_failed: AtomicBool::new(false),
            stall,
            owner: process::id(),
        })
    }

    fn is_inherited(&self) -> bool {
        self.owner != process::id()
    }

    /// False if the connection fails, or has failed before.
    fn attempt(&self, awaited: Option<Destination>, action: impl FnOnce(&mut Wire) -> io::Result<()>) -> bool {
        if self.has_failed() {
            let wire = if self.is_inherited() { self.wire.try_lock().ok() } else { Some(lock(&self.wire)) };
            if let Some(mut wire) = wire {
                wire.abandon();
            }
            if let Some(destination) = awaited {
                destination.fill_with_nan();
            }
            return false;
        }
        let mut wire = lock(&self.wire);
        // If another thread has failed meanwhile, the socket is shut down and this fails at once.
        let outcome = action(&mut wire);
        wire.awaited.extend(awaited);
        let Err(cause) = outcome else { return !self.has_failed.load(Ordering::Relaxed) };
        if cause.kind() == io::ErrorKind::TimedOut {
            *lock(&self.stall) = Some(Stall::now());
        }
        let is_first = !self.has_failed.swap(true, Ordering::Relaxed);
        wire.abandon();
        drop(wire);
        match cause.kind() {
            _ if !is_first => {}
            io::ErrorKind::TimedOut => error!("the RPC server {} has stalled", self.address),
            io::ErrorKind::UnexpectedEof => error!("the RPC server {} has closed the connection", self.address),
            _ => error!("lost the RPC server {}: {cause}", self.address),
        }
        false
    }

    pub fn has_failed(&self) -> bool {
        if self.is_inherited() && !self.has_failed.swap(true, Ordering::Relaxed) {
            error!("a forked process cannot use its parent's connection to the RPC server {}", self.address);
        }
        self.has_failed.load(Ordering::Relaxed)
    }

    /// `None` once the connection has failed.
    pub fn graphs(&self) -> Option<MutexGuard<'_, Graphs>> {
        (!self.has_failed()).then(|| lock(&self.graphs))
    }

    /// Queues a request that has no reply.
    pub fn tell(&self, request: impl Request, payload: &[u8]) -> bool {
        self.attempt(None, |wire| {
            wire.is_unconfirmed = true;
            wire.write(request, payload)
        })
    }

    /// Sends a request whose reply is stored by a later [`wait`](Self::wait).
    ///
    /// # Safety
    /// The destination must stay valid, and unused, until then.
    pub unsafe fn ask_later(&self, request: impl Request, destination: *mut [u8]) -> bool {
        self.attempt(Some(Destination(destination)), |wire| {
            wire.is_unconfirmed = false;
            wire.write(request, &[])?;
            wire.socket.flush()
        })
    }

    pub fn ask_into(&self, request: impl Request, reply: &mut [u8]) -> bool {
        // SAFETY: the reply has arrived, or the connection has failed and dropped the destination, before this returns.
        let is_sent = unsafe { self.ask_later(request, reply) };
        self.wait(self.ticket()) && is_sent
    }

    pub fn ask<T: Pod>(&self, request: impl Request) -> Option<T> {
        let mut reply = T::zeroed();
        self.ask_into(request, bytemuck::bytes_of_mut(&mut reply)).then_some(reply)
    }

    /// Stands for the replies that were asked for so far.
    pub fn ticket(&self) -> u64 {
        if self.has_failed() {
            return 0;
        }
        let wire = lock(&self.wire);
        wire.n_settled + wire.awaited.len() as u64
    }

    /// Sends what is queued, and waits for a ticket's replies.
    pub fn wait(&self, ticket: u64) -> bool {
        self.attempt(None, |wire| wire.collect(ticket))
    }

    pub fn flush(&self) -> bool {
        self.wait(0)
    }

    /// Waits until the server has shown that it has done every request so far. It does them in order, so any reply will
    /// do.
    pub fn confirm(&self) -> Status {
        let needs_reply = !self.has_failed() && lock(&self.wire).is_unconfirmed;
        let is_done = if needs_reply { self.ask::<u32>(CountDevices {}).is_some() } else { self.wait(self.ticket()) };
        if is_done { Ok(()) } else { Err(ggml_status::FAILED) }
    }
}
