//! The client: servers' devices as ordinary devices.

mod buffer;
mod connection;
mod device;
mod endpoint;
mod graph;
mod socket;

use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use device::RemoteDevice;
pub use device::is_remote;
use endpoint::Endpoint;
use ggml_backend::implement::RegistrationImpl;
use ggml_backend::{Device, Registration};

use crate::protocol::CountDevices;

/// Poisoning is ignored: a request that a panic has cut short breaks the protocol, which fails the connection.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Text for C, which came from C and so has no NUL.
fn c_string(text: String) -> CString {
    CString::new(text).unwrap_or_default()
}

struct RemoteServer {
    name: CString,
    devices: Vec<Device>,
}

impl RegistrationImpl for RemoteServer {
    fn name(&self) -> &CStr {
        &self.name
    }

    fn devices(&self, _: Registration) -> &[Device] {
        &self.devices
    }
}

/// The servers that a process uses.
pub struct Remotes {
    /// What their devices say that they belong to.
    family: Registration,
    servers: Mutex<Vec<(String, Registration)>>,
}

impl Remotes {
    pub fn new(family: Registration) -> Self {
        Self { family, servers: Mutex::default() }
    }

    pub fn family(&self) -> Registration {
        self.family
    }

    /// The devices of the server at `HOST:PORT`: the same on every call. A failure is logged.
    pub fn server(&self, address: &str) -> Option<Registration> {
        let mut servers = lock(&self.servers);
        if let Some(&(_, server)) = servers.iter().find(|(known, _)| known == address) {
            return Some(server);
        }
        let endpoint = Arc::new(Endpoint::new(address));
        let connection = endpoint.connect()?;
        let first_number: usize = servers.iter().map(|(_, server)| server.device_count()).sum();
        let device = |index| {
            let device = RemoteDevice::new(&endpoint, &connection, index, first_number + index as usize)?;
            Some(Device::new(self.family, device))
        };
        let devices = (0..connection.ask::<u32>(CountDevices {})?).map(device).collect::<Option<_>>()?;
        let server = Registration::new(RemoteServer { name: c_string(format!("RPC[{address}]")), devices });
        servers.push((address.to_owned(), server));
        Some(server)
    }
}
