//! Clients and servers. An endpoint is `HOST:PORT`.

use std::ffi::CStr;
use std::net::TcpListener;
use std::sync::LazyLock;

use ::ggml_backend::implement::RegistrationImpl;
use ::ggml_backend::info;
use ggml_rpc::{Remotes, Server};

use crate::prelude::*;

/// It has no devices of its own. Programs find its functions by name.
struct Family;

impl RegistrationImpl for Family {
    fn name(&self) -> &CStr {
        c"RPC"
    }

    fn devices(&self, _: Registration) -> &[Device] {
        &[]
    }

    fn procedure(&self, name: &CStr) -> *mut c_void {
        match name.to_bytes() {
            b"ggml_backend_rpc_add_server" => ggml_backend_rpc_add_server as *mut c_void,
            b"ggml_backend_rpc_start_server" => ggml_backend_rpc_start_server as *mut c_void,
            _ => ptr::null_mut(),
        }
    }
}

static REMOTES: LazyLock<Remotes> = LazyLock::new(|| Remotes::new(Registration::new(Family)));

fn remote_device(endpoint: Arg<Text>, index: u32) -> Option<Device> {
    ggml_backend_rpc_add_server(endpoint)?.device(index as usize)
}

/// The registration that all servers' devices belong to.
#[export]
pub extern "C" fn ggml_backend_rpc_reg() -> Registration {
    REMOTES.family()
}

/// The devices of a server, for `ggml_backend_register`. If it cannot be reached, this logs why and returns NULL.
#[export]
pub extern "C" fn ggml_backend_rpc_add_server(endpoint: Arg<Text>) -> Option<Registration> {
    REMOTES.server(&endpoint.c_str().to_string_lossy())
}

/// A new backend on one of a server's devices, or NULL.
#[export]
pub extern "C" fn ggml_backend_rpc_init(endpoint: Arg<Text>, device: u32) -> Option<Owned<Backend>> {
    remote_device(endpoint, device)?.init(None)
}

/// Whether a backend works on a server's device.
#[export]
pub extern "C" fn ggml_backend_is_rpc(backend: Option<Backend>) -> bool {
    backend.is_some_and(ggml_rpc::is_remote)
}

/// The memory of one of a server's devices, or NULL.
#[export]
pub extern "C" fn ggml_backend_rpc_buffer_type(endpoint: Arg<Text>, device: u32) -> Option<BufferType> {
    remote_device(endpoint, device).map(Device::buffer_type)
}

/// How many bytes that memory has. Both are 0 if the server cannot be reached.
#[export]
pub extern "C" fn ggml_backend_rpc_get_device_memory(
    endpoint: Arg<Text>,
    device: u32,
    free: Out<usize>,
    total: Out<usize>,
) {
    let memory = remote_device(endpoint, device).map_or((0, 0), Device::memory);
    store(free, memory.0);
    store(total, memory.1);
}

/// Serves these devices, and returns only if it cannot listen. Unless `cache_dir` is NULL, large weights are kept in
/// that folder, so that clients need not send them again.
#[export]
pub unsafe extern "C" fn ggml_backend_rpc_start_server(
    endpoint: Arg<Text>,
    cache_dir: Option<Text>,
    n_threads: usize,
    n_devices: usize,
    devices: *mut ggml_backend_dev_t,
) {
    let address = endpoint.c_str().to_string_lossy();
    if n_devices == 0 || devices.is_null() {
        return error!("cannot serve at {address}: there are no devices");
    }
    // SAFETY: the array holds that many devices.
    let devices: Vec<Device> = unsafe { handles(devices, n_devices) };
    let server = Server { devices, n_threads, cache: cache_dir.map(|folder| folder.path().to_owned()) };
    let cause = match TcpListener::bind(&*address) {
        Ok(listener) => {
            let names: Vec<_> = server.devices.iter().map(Device::name).collect();
            info!(
                "serving {names:?} at {address}, with RPC protocol {RPC_PROTO_MAJOR_VERSION}.{RPC_PROTO_MINOR_VERSION}"
            );
            server.serve(&listener)
        }
        Err(cause) => cause,
    };
    error!("cannot serve at {address}: {cause}");
}
