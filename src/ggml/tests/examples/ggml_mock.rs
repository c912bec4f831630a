//! A plug-in with two simulated GPUs, to try offloading and splitting on a machine that has none.
//!
//! ```sh
//! cargo build --release --package ggml-tests --example ggml_mock
//! export GGML_BACKEND_PATH=target/release/examples/libggml_mock.so
//! ```
//!
//! `GGML_MOCK_LINK` limits their queued uploads to so many megabytes a second.

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock, Mutex};

use ggml_backend::implement::RegistrationImpl;
use ggml_backend::{Device, Registration};
use ggml_tests::mock::{self, Options, Record};

struct Pair([Device; 2]);

impl RegistrationImpl for Pair {
    fn name(&self) -> &CStr {
        c"Mock"
    }

    fn devices(&self, _: Registration) -> &[Device] {
        &self.0
    }

    fn procedure(&self, name: &CStr) -> *mut c_void {
        if name == c"ggml_mock_set_failed" { set_failed as *mut c_void } else { std::ptr::null_mut() }
    }
}

static RECORDS: Mutex<Vec<Arc<Record>>> = Mutex::new(Vec::new());

/// Makes one of the two report that it has failed, or no longer.
extern "C" fn set_failed(index: usize, has_failed: bool) {
    RECORDS.lock().unwrap()[index].has_failed.store(has_failed, Ordering::Relaxed);
}

fn device(name: &'static CStr) -> Device {
    let link_rate = std::env::var("GGML_MOCK_LINK").map_or(f64::INFINITY, |rate| rate.parse::<f64>().unwrap() * 1e6);
    let (device, record) = mock::device(Options { name, offload_rows: 32, link_rate, ..Options::default() });
    RECORDS.lock().unwrap().push(record);
    device
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Registration {
    static PAIR: LazyLock<Registration> = LazyLock::new(|| Registration::new(Pair([c"Mock0", c"Mock1"].map(device))));
    *PAIR
}
