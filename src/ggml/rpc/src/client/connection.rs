//! One TCP connection. Requests are queued, and replies are collected only when they are needed.
//!
//! The first failure is logged and ends the connection for good, since the server frees what it held.

use std::collections::VecDeque;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytemuck::Pod;
use ggml_abi::{RPC_PROTO_MAJOR_VERSION, RPC_PROTO_MINOR_VERSION};
use ggml_backend::error;
use rustc_hash::FxHashMap;

use super::lock;
use crate::protocol::{self, Greeting, HAS_CACHE, Hello, Request, invalid};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A server that waits for us to take its replies reads no requests. This much fits in the sockets' buffers.
const MAX_UNREAD_BYTES: usize = 32 << 10;

/// How long a server may be silent. It is silent while it computes, too.
fn timeout() -> Option<Duration> {
    let seconds = std::env::var("GUANACO_RPC_TIMEOUT").ok().and_then(|text| text.parse().ok()).unwrap_or(300);
    (seconds > 0).then(|| Duration::from_secs(seconds))
}

/// A server's address. It is connected only while something needs it, as some servers take one client at a time.
pub struct Endpoint {
    pub address: String,
    current: Mutex<Weak<Connection>>,
}

impl Endpoint {
    pub fn new(address: &str) -> Self {
        Self { address: address.to_owned(), current: Mutex::default() }
    }

    /// The connection in use or, if there is none or it has failed, a new one. A failure is logged.
    pub fn connect(&self) -> Option<Arc<Connection>> {
        let mut current = lock(&self.current);
        if let Some(connection) = current.upgrade().filter(|connection| !connection.has_failed()) {
            return Some(connection);
        }
        let opened = Connection::open(&self.address);
        let connection =
            Arc::new(opened.inspect_err(|cause| error!("cannot reach the RPC server {}: {cause}", self.address)).ok()?);
        *current = Arc::downgrade(&connection);
        Some(connection)
    }
}

/// Where a reply is to go.
struct Place(*mut [u8]);

// SAFETY: whoever asked for the reply leaves that memory alone until it has arrived.
unsafe impl Send for Place {}

struct Wire {
    writer: BufWriter<TcpStream>,
    reader: BufReader<TcpStream>,
    awaited: VecDeque<Place>,
    /// The replies that have arrived, or never will.
    n_settled: u64,
    has_failed: bool,
}

impl Wire {
    fn write<R: Request>(&mut self, request: R, payload: &[u8]) -> io::Result<()> {
        if self.awaited.iter().map(|place| place.0.len() + 8).sum::<usize>() > MAX_UNREAD_BYTES {
            self.collect(u64::MAX)?;
        }
        let len = (size_of::<R>() + payload.len()) as u64;
        [&[R::COMMAND][..], &len.to_ne_bytes(), bytemuck::bytes_of(&request), payload]
            .into_iter()
            .try_for_each(|part| self.writer.write_all(part))
    }

    /// Sends what is queued, and reads replies until `count` have arrived in all or none is awaited.
    fn collect(&mut self, count: u64) -> io::Result<()> {
        self.writer.flush()?;
        while let Some(&Place(place)) = self.awaited.front().filter(|_| self.n_settled < count) {
            if protocol::read::<u64>(&mut self.reader)? != place.len() as u64 {
                return Err(invalid("a reply has the wrong length"));
            }
            // SAFETY: the promise made to `ask_later`.
            self.reader.read_exact(unsafe { &mut *place })?;
            self.awaited.pop_front();
            self.n_settled += 1;
        }
        Ok(())
    }

    /// Fills the places of lost replies with what reads as NaN, so that nobody takes them for results.
    fn abandon(&mut self) {
        self.has_failed = true;
        let _ = self.reader.get_ref().shutdown(Shutdown::Both);
        self.n_settled += self.awaited.len() as u64;
        // SAFETY: as in `collect`.
        self.awaited.drain(..).for_each(|place| unsafe { (*place.0).fill(0xff) });
    }
}

pub struct Connection {
    address: String,
    pub server_has_cache: bool,
    wire: Mutex<Wire>,
    /// For each device, the graphs that take a place on the server, and whether it can still compute them.
    pub graphs: Mutex<FxHashMap<u32, FxHashMap<u64, bool>>>,
}

impl Connection {
    fn open(address: &str) -> io::Result<Self> {
        let mut stream = Err(invalid("the name has no address"));
        for candidate in address.to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&candidate, CONNECT_TIMEOUT));
        }
        let stream = stream?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(timeout())?;
        stream.set_write_timeout(timeout())?;
        let (writer, reader) = (BufWriter::with_capacity(1 << 16, stream.try_clone()?), BufReader::new(stream));
        let mut wire = Wire { writer, reader, awaited: VecDeque::new(), n_settled: 0, has_failed: false };

        wire.write(Hello { transports: [0; 24] }, &[])?;
        wire.writer.flush()?;
        if protocol::read::<u64>(&mut wire.reader)? != size_of::<Greeting>() as u64 {
            return Err(invalid("it speaks another protocol"));
        }
        let Greeting { major, minor, flags, .. } = protocol::read(&mut wire.reader)?;
        if (major, minor) != (RPC_PROTO_MAJOR_VERSION, RPC_PROTO_MINOR_VERSION) {
            let ours = format!("{RPC_PROTO_MAJOR_VERSION}.{RPC_PROTO_MINOR_VERSION}");
            return Err(invalid(format!("it speaks protocol {major}.{minor}, and this library {ours}")));
        }
        Ok(Self {
            address: address.to_owned(),
            server_has_cache: flags & HAS_CACHE != 0,
            wire: wire.into(),
            graphs: Mutex::default(),
        })
    }

    /// False if the connection fails, or has failed before.
    fn attempt(&self, awaited: Option<Place>, action: impl FnOnce(&mut Wire) -> io::Result<()>) -> bool {
        let mut wire = lock(&self.wire);
        let result = (!wire.has_failed).then(|| action(&mut wire));
        wire.awaited.extend(awaited);
        let Some(Ok(())) = result else {
            wire.abandon();
            drop(wire);
            match result.and_then(Result::err).map(|cause| (cause.kind(), cause)) {
                Some((io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut, _)) => {
                    error!("the RPC server {} has stalled", self.address)
                }
                Some((io::ErrorKind::UnexpectedEof, _)) => {
                    error!("the RPC server {} has closed the connection", self.address)
                }
                Some((_, cause)) => error!("lost the RPC server {}: {cause}", self.address),
                None => {}
            }
            return false;
        };
        true
    }

    pub fn has_failed(&self) -> bool {
        lock(&self.wire).has_failed
    }

    /// Queues a request that has no reply.
    pub fn tell(&self, request: impl Request, payload: &[u8]) -> bool {
        self.attempt(None, |wire| wire.write(request, payload))
    }

    /// Sends a request whose reply is stored by a later [`wait`](Self::wait).
    ///
    /// # Safety
    /// The place must stay valid, and unused, until then.
    pub unsafe fn ask_later(&self, request: impl Request, place: *mut [u8]) -> bool {
        self.attempt(Some(Place(place)), |wire| wire.write(request, &[]).and_then(|()| wire.writer.flush()))
    }

    pub fn ask_into(&self, request: impl Request, reply: &mut [u8]) -> bool {
        // SAFETY: the reply has arrived, or the connection has failed and dropped the place, before this returns.
        let is_sent = unsafe { self.ask_later(request, reply) };
        self.wait(self.ticket()) && is_sent
    }

    pub fn ask<T: Pod>(&self, request: impl Request) -> Option<T> {
        let mut reply = T::zeroed();
        self.ask_into(request, bytemuck::bytes_of_mut(&mut reply)).then_some(reply)
    }

    /// Stands for the replies that were asked for so far.
    pub fn ticket(&self) -> u64 {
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
}
