//! Noting when the CPU reaches a point in a graph.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use ggml_abi::ggml_tensor;

use crate::Tensor;

#[derive(Clone, Default)]
pub struct Clock(Arc<Reading>);

type Reading = Mutex<Option<Instant>>;

impl Clock {
    /// When it was last passed, if that was since the last call.
    pub fn take(&self) -> Option<Instant> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

unsafe extern "C" fn note(_: *mut ggml_tensor, _: *const ggml_tensor, _: c_int, _: c_int, reading: *mut c_void) {
    // SAFETY: the graph holds the clock.
    *unsafe { &*reading.cast::<Reading>() }.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
}

impl Tensor<'_> {
    /// The same values, which must lie in host memory, once `clock` has noted that they are there.
    pub fn passing(self, clock: &Clock) -> Self {
        self.graph.clocks.borrow_mut().push(clock.clone());
        let reading = Arc::as_ptr(&clock.0).cast_mut().cast();
        build!(self, ggml_map_custom1_inplace(self.raw, Some(note), 1, reading))
    }
}
