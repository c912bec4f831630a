//! What becomes of a panic at the C boundary. `capi-tests/exceptions.cpp` has one in an exported function.

use std::ffi::CStr;

use ggml_abi::{Graph, ggml_status};
use ggml_backend::exception::catch_status;
use ggml_backend::implement::BackendImpl;
use ggml_backend::{Backend, Status};
use ggml_tests::*;

struct Faulty;

impl BackendImpl for Faulty {
    fn name(&self) -> &CStr {
        c"Faulty"
    }

    fn compute(&self, _: Graph) -> Status {
        panic!("a bug")
    }
}

#[test]
fn a_backend_that_panics_fails_the_graph() {
    // SAFETY: the handle is used only here.
    let backend = unsafe { Backend::new(cpu_device(), b"a faulty backend", Faulty).aliased() };
    let context = context();
    let graph = context.graph(1, false);
    assert_eq!(backend.compute(graph), Err(ggml_status::FAILED));
    assert_eq!(catch_status("go on", || Ok(())), Ok(()));
}
