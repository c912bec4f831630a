//! A server's address, and when to connect to it.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ggml_backend::error;

use super::connection::Connection;
use super::lock;
use super::socket::Socket;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a stalled server gets to answer a new connection, and the pause before it is tried again.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

/// How long a server may be silent. It is silent while it computes, too.
fn timeout() -> Duration {
    match std::env::var("GUANACO_RPC_TIMEOUT").ok().and_then(|text| text.trim().parse().ok()).unwrap_or(300) {
        0 => Duration::MAX,
        seconds => Duration::from_secs(seconds),
    }
}

/// A timeout that the server has not answered since. For as long again, new connections are only probes. Otherwise one
/// call, which may need the server many times, would wait out the timeout as often.
#[derive(Clone, Copy)]
pub struct Stall {
    began: Instant,
    next_probe: Instant,
}

impl Stall {
    pub fn now() -> Self {
        let now = Instant::now();
        Self { began: now, next_probe: now }
    }
}

/// Where an endpoint's connections report that they have timed out.
pub type SharedStall = Arc<Mutex<Option<Stall>>>;

/// It is connected only while something needs it, as some servers take one client at a time.
pub struct Endpoint {
    pub address: String,
    current: Mutex<Weak<Connection>>,
    stall: SharedStall,
}

impl Endpoint {
    pub fn new(address: &str) -> Self {
        Self { address: address.to_owned(), current: Mutex::default(), stall: Arc::default() }
    }

    /// The connection in use or, if there is none or it has failed, a new one. A failure is logged.
    pub fn connect(&self) -> Option<Arc<Connection>> {
        let mut current = lock(&self.current);
        if let Some(connection) = current.upgrade().filter(|connection| !connection.has_failed()) {
            return Some(connection);
        }
        match self.open() {
            Ok(connection) => {
                let connection = Arc::new(connection);
                *current = Arc::downgrade(&connection);
                Some(connection)
            }
            Err(cause) => {
                drop(current);
                error!("cannot reach the RPC server {}: {cause}", self.address);
                None
            }
        }
    }

    fn open(&self) -> io::Result<Connection> {
        let timeout = timeout();
        let stall = lock(&self.stall).filter(|stall| stall.began.elapsed() < timeout);
        let limit = match stall {
            None => timeout,
            Some(stall) if stall.next_probe <= Instant::now() => PROBE_TIMEOUT,
            Some(_) => return Err(io::ErrorKind::TimedOut.into()),
        };
        let started = Instant::now();
        let opened = Socket::connect(&self.address, limit.min(CONNECT_TIMEOUT)).and_then(|mut socket| {
            socket.timeout = limit.saturating_sub(started.elapsed());
            Connection::open(&self.address, socket, timeout, self.stall.clone())
        });
        let has_timed_out = opened.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::TimedOut);
        let next_probe = Instant::now() + PROBE_TIMEOUT;
        *lock(&self.stall) = has_timed_out.then(|| Stall { next_probe, ..stall.unwrap_or_else(Stall::now) });
        opened
    }
}
