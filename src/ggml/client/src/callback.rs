//! A program's callbacks, and the trampolines through which libggml calls them.
//!
//! llama.cpp's libggml calls some on its worker threads, and is left in a bad state if others unwind. So no exception
//! of theirs may reach it: a trampoline catches it and keeps it for whoever started the work.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ggml_abi::{ggml_opt_adamw_params, ggml_opt_optimizer_params, ggml_opt_sgd_params, ggml_tensor};
use ggml_exception::{Exception, MayThrow, catch};

/// A C function with the pointer to pass it.
#[derive(Clone, Copy)]
pub struct Callback<F> {
    function: Option<F>,
    data: *mut c_void,
}

// SAFETY: the caller of `new` promises that any thread may call the function with the pointer.
unsafe impl<F> Send for Callback<F> {}
// SAFETY: a shared `Callback` can only be copied, and copies may be used on any thread.
unsafe impl<F> Sync for Callback<F> {}

impl<F: Copy> Callback<F> {
    pub const NONE: Self = Self { function: None, data: ptr::null_mut() };

    /// # Safety
    /// While this value or a copy is in use, any thread must be able to call `function` with `data`.
    pub unsafe fn new(function: Option<F>, data: *mut c_void) -> Self {
        Self { function, data }
    }

    pub fn parts(self) -> (Option<F>, *mut c_void) {
        (self.function, self.data)
    }
}

pub(crate) type AbortCallback = unsafe extern "C" fn(*mut c_void) -> bool;
pub(crate) type EvalCallback = unsafe extern "C" fn(*mut ggml_tensor, bool, *mut c_void) -> bool;
pub(crate) type GetOptPars = unsafe extern "C" fn(*mut c_void) -> ggml_opt_optimizer_params;

/// A callback and what it has thrown. It is not called again until that is taken.
pub(crate) struct Guarded<F>(Mutex<State<F>>);

struct State<F> {
    callback: Callback<F>,
    thrown: Option<Exception>,
    n_calls: usize,
}

impl<F: Copy + MayThrow> Guarded<F> {
    pub fn new(callback: Callback<F>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { callback, thrown: None, n_calls: 0 })))
    }

    fn state(&self) -> MutexGuard<'_, State<F>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn replace(&self, callback: Callback<F>) {
        *self.state() = State { callback, thrown: None, n_calls: 0 };
    }

    /// How often it has been called since it was set.
    pub fn n_calls(&self) -> usize {
        self.state().n_calls
    }

    /// Takes the exception that was thrown since the last check.
    pub fn check(&self) -> Result<(), Exception> {
        self.state().thrown.take().map_or(Ok(()), Err)
    }

    /// What to give libggml, which may call it for as long as `self` lives. No function if there is no callback.
    fn parts(&self, trampoline: F) -> (Option<F>, *mut c_void) {
        (self.state().callback.function.map(|_| trampoline), ptr::from_ref(self).cast_mut().cast())
    }

    /// `None` if the callback throws or has thrown.
    ///
    /// # Safety
    /// `this` must come from [`parts`](Self::parts) of a value that is still live.
    unsafe fn call<T>(this: *mut c_void, call: impl FnOnce(F::Unwinding, *mut c_void) -> T) -> Option<T> {
        // SAFETY: the caller promises that `this` points to a live `Guarded<F>`.
        let this = unsafe { &*this.cast::<Self>() };
        let callback = Some(this.state()).filter(|state| state.thrown.is_none())?.callback;
        let function = callback.function?.may_throw();
        this.state().n_calls += 1;
        catch(|| call(function, callback.data)).map_err(|exception| this.state().thrown = Some(exception)).ok()
    }
}

impl Guarded<AbortCallback> {
    /// An exception stops the graph.
    pub fn trampoline(&self) -> (Option<AbortCallback>, *mut c_void) {
        unsafe extern "C" fn abort(this: *mut c_void) -> bool {
            // SAFETY: libggml passes the pointer from `parts`, and `Callback::new` requires that the function can be
            // called with its data.
            unsafe { Guarded::<AbortCallback>::call(this, |function, data| function(data)) }.unwrap_or(true)
        }
        self.parts(abort)
    }
}

impl Guarded<EvalCallback> {
    /// After an exception the graph runs to its end unobserved. To answer "stop" would skip only the rest of one split,
    /// and the next would read what was never computed.
    pub fn trampoline(&self) -> (Option<EvalCallback>, *mut c_void) {
        unsafe extern "C" fn eval(node: *mut ggml_tensor, ask: bool, this: *mut c_void) -> bool {
            // SAFETY: libggml passes the pointer from `parts`, and `Callback::new` requires that the function can be
            // called with its data.
            unsafe { Guarded::<EvalCallback>::call(this, |function, data| function(node, ask, data)) }.unwrap_or(!ask)
        }
        self.parts(eval)
    }
}

impl Guarded<GetOptPars> {
    /// An optimizer step cannot be cancelled, so after an exception it gets the smallest learning rate that ggml
    /// accepts.
    pub fn trampoline(&self) -> (Option<GetOptPars>, *mut c_void) {
        const IDLE_STEP: ggml_opt_optimizer_params = ggml_opt_optimizer_params {
            adamw: ggml_opt_adamw_params { alpha: f32::MIN_POSITIVE, beta1: 0.9, beta2: 0.999, eps: 1e-8, wd: 0.0 },
            sgd: ggml_opt_sgd_params { alpha: f32::MIN_POSITIVE, wd: 0.0 },
        };
        unsafe extern "C" fn get_opt_pars(this: *mut c_void) -> ggml_opt_optimizer_params {
            // SAFETY: libggml passes the pointer from `parts`, and `Callback::new` requires that the function can be
            // called with its data.
            unsafe { Guarded::<GetOptPars>::call(this, |function, data| function(data)) }.unwrap_or(IDLE_STEP)
        }
        self.parts(get_opt_pars)
    }
}
