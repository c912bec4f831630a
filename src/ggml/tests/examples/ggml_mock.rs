//! A plug-in with two simulated GPUs, to try offloading and splitting on a machine that has none.
//!
//! ```sh
//! cargo build --release --package ggml-tests --example ggml_mock
//! export GGML_BACKEND_PATH=target/release/examples/libggml_mock.so
//! ```

use std::ffi::CStr;
use std::sync::LazyLock;

use ggml_backend::implement::RegistrationImpl;
use ggml_backend::{Device, Registration};
use ggml_tests::mock::{self, Options};

struct Pair([Device; 2]);

impl RegistrationImpl for Pair {
    fn name(&self) -> &CStr {
        c"Mock"
    }

    fn devices(&self, _: Registration) -> &[Device] {
        &self.0
    }
}

fn device(name: &'static CStr) -> Device {
    mock::device(Options { name, offload_rows: 32, ..Options::default() }).0
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Registration {
    static PAIR: LazyLock<Registration> = LazyLock::new(|| Registration::new(Pair([c"Mock0", c"Mock1"].map(device))));
    *PAIR
}
