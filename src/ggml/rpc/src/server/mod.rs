//! The server: each client gets a thread, backends and buffers of its own.

mod cache;
mod graph;
mod memory;
mod operands;
mod session;

use std::io;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ggml_abi::ggml_backend_set_n_threads_t;
use ggml_backend::exception::catch;
use ggml_backend::{Aliased, Backend, Device, info, warn};
use session::Session;

const MAX_CLIENTS: usize = 64;

pub struct Server {
    pub devices: Vec<Device>,
    /// For the devices that compute on threads.
    pub n_threads: usize,
    /// Where to keep large weights, so that clients need not send them again.
    pub cache: Option<PathBuf>,
}

impl Server {
    /// Serves clients until the listener fails.
    pub fn serve(&self, listener: &TcpListener) -> io::Error {
        let n_clients = &AtomicUsize::new(0);
        thread::scope(|scope| {
            loop {
                let (stream, peer) = match listener.accept() {
                    Ok(client) => client,
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                    Err(error) => return error,
                };
                let client = move || {
                    info!("{peer} has connected");
                    match self.serve_client(stream) {
                        Ok(()) => info!("{peer} has left"),
                        Err(cause) => warn!("closed the connection of {peer}: {cause}"),
                    }
                    n_clients.fetch_sub(1, Ordering::Relaxed);
                };
                if n_clients.fetch_add(1, Ordering::Relaxed) >= MAX_CLIENTS
                    || thread::Builder::new().spawn_scoped(scope, client).is_err()
                {
                    n_clients.fetch_sub(1, Ordering::Relaxed);
                    warn!("refused {peer}: there are too many clients");
                }
            }
        })
    }

    /// Serves one client until it leaves or breaks the protocol.
    pub fn serve_client(&self, stream: TcpStream) -> io::Result<()> {
        catch(|| Session::start(self, stream)?.map_or(Ok(()), Session::run)).map_err(io::Error::other)?
    }

    fn open_backend(&self, device: Device) -> io::Result<Aliased<Backend>> {
        let backend = device.init(None).ok_or_else(|| io::Error::other(format!("{:?} cannot start", device.name())))?;
        // SAFETY: the session keeps the backend, and lends its handle only for a call.
        let backend = unsafe { backend.aliased() };
        let procedure = device.registration().map(|registration| registration.procedure(c"ggml_backend_set_n_threads"));
        // SAFETY: the procedure of that name has this type.
        let set_n_threads: ggml_backend_set_n_threads_t =
            procedure.and_then(|procedure| unsafe { std::mem::transmute(procedure) });
        if let Some(set_n_threads) = set_n_threads {
            // SAFETY: the backend belongs to the registration that gave the procedure.
            unsafe { set_n_threads(backend.as_ptr(), self.n_threads.try_into().unwrap_or(i32::MAX)) };
        }
        Ok(backend)
    }
}
