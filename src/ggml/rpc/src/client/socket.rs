//! A TCP socket on which the server may be silent for only so long.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::process;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::protocol::invalid;

/// The longest wait that `poll` takes on every system.
const LONGEST_POLL: Duration = Duration::from_secs(24 * 60 * 60);

/// It waits with `poll`, since a socket's own timeout starts anew after each signal.
pub struct Socket {
    stream: TcpStream,
    /// How long a read or a write may go without moving a byte.
    pub timeout: Duration,
    /// The process that connected. A forked child has the same socket, and must leave it alone.
    owner: u32,
}

impl Socket {
    /// Tries each of the name's addresses, all within `timeout`.
    pub fn connect(address: &str, timeout: Duration) -> io::Result<Self> {
        let candidates: Vec<_> = address.to_socket_addrs()?.collect();
        let mut stream = Err(invalid("the name has no address"));
        for candidate in &candidates {
            stream = stream.or_else(|_| TcpStream::connect_timeout(candidate, timeout / candidates.len() as u32));
        }
        let stream = stream?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, timeout, owner: process::id() })
    }

    /// Ends the connection, even if a forked child still has the socket open. In that child it does nothing.
    pub fn shutdown(&self) {
        if self.owner == process::id() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }

    fn transfer(
        &self,
        ready: PollFlags,
        mut attempt: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.owner != process::id() {
            return Err(io::Error::other("the connection belongs to the parent process"));
        }
        let started = Instant::now();
        loop {
            match attempt(&self.stream) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.wait(ready, started)?,
                outcome => return outcome,
            }
        }
    }

    fn wait(&self, ready: PollFlags, started: Instant) -> io::Result<()> {
        loop {
            let left = self.timeout.saturating_sub(started.elapsed());
            let limit = Timespec::try_from(left.min(LONGEST_POLL)).map_err(io::Error::other)?;
            match poll(&mut [PollFd::new(&self.stream, ready)], Some(&limit)) {
                Ok(0) if left.is_zero() => return Err(io::ErrorKind::TimedOut.into()),
                Ok(0) | Err(Errno::INTR) => {}
                Ok(_) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.transfer(PollFlags::IN, |mut stream| stream.read(bytes))
    }
}

/// There is no `write_vectored`: on a [`TcpStream`] that can raise `SIGPIPE`, and `write` cannot.
impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.transfer(PollFlags::OUT, |mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.shutdown();
    }
}
