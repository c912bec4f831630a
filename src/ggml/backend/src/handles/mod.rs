//! Calling a backend. Each handle fills in for the optional functions that its backend lacks.

use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::ops::Deref;

use ggml_abi::{CEnum, ggml_status};

/// Calls an optional function of a handle's table with the handle and these arguments. `None` if it is absent.
///
/// A valid handle's functions accept valid handles; whoever passes anything else vouches for it in a comment.
/// They may throw: see [`exception`](crate::exception).
macro_rules! try_call {
    ($handle:ident . $function:ident ($($argument:expr),*)) => {
        ggml_abi::field!($handle.iface.$function).map(|function| {
            // SAFETY: see the macro's description.
            unsafe { $crate::exception::MayThrow::may_throw(function)($handle.as_ptr(), $($argument),*) }
        })
    };
}

/// [`try_call!`] for a function that every backend must have.
macro_rules! call {
    ($handle:ident . $function:ident ($($argument:expr),*)) => {
        $crate::handles::try_call!($handle.$function($($argument),*))
            .unwrap_or_else(|| $crate::abort!("the backend has no function {}", stringify!($function)))
    };
}

/// The handle for a pointer that a backend gave out.
macro_rules! adopt {
    ($handle:ident, $pointer:expr) => {{
        let pointer = $pointer;
        // SAFETY: what a valid backend gives out is valid or null.
        unsafe { $handle::from_raw(pointer) }
    }};
}

pub(crate) use {call, try_call};

mod backend;
mod buffer;
mod device;

pub use backend::{Backend, Event};
pub use buffer::{Buffer, BufferType};
pub use device::{Device, Registration};

/// How a call into a backend ended. The error is never `SUCCESS`.
pub type Status = Result<(), ggml_status>;

pub(crate) fn status(raw: CEnum<ggml_status>) -> Status {
    match raw.get().unwrap_or(ggml_status::FAILED) {
        ggml_status::SUCCESS => Ok(()),
        failure => Err(failure),
    }
}

/// A string that a backend gave out, which lives as long as the object that it describes.
fn text<H>(_owner: &H, text: *const c_char) -> &CStr {
    // SAFETY: a valid backend's names are C strings that last.
    if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } }
}

/// A handle to something that must be freed.
pub trait Free: Copy {
    /// # Safety
    /// Nothing may use the object afterwards.
    unsafe fn free(self);
}

/// The only way to reach an object, which it frees when it is dropped. It lends no handle to safe code, since a handle
/// is `Copy` and has no lifetime: the graphs of C programs lead from one context and buffer to another in any order.
///
/// ```compile_fail
/// let buffer = ggml_backend::host::buffer_type().alloc(64).unwrap();
/// let dangling: ggml_backend::Buffer = *buffer;
/// ```
#[repr(transparent)]
pub struct Owned<H: Free>(H);

impl<H: Free> Owned<H> {
    /// # Safety
    /// Nobody else may free the object, or use it after this is dropped.
    pub unsafe fn new(handle: H) -> Self {
        Self(handle)
    }

    /// Gives the object up, to C as a rule.
    pub fn release(self) -> H {
        ManuallyDrop::new(self).0
    }

    /// An owner that lends the handle.
    ///
    /// # Safety
    /// Once that owner is dropped, nothing may use a copy of the handle, or a tensor or graph that lies in the object.
    pub unsafe fn aliased(self) -> Aliased<H> {
        Aliased(self)
    }
}

impl<H: Free> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and whoever took a handle from it has promised to be done with that.
        unsafe { self.0.free() }
    }
}

/// An owner whose handle is in use elsewhere: see [`Owned::aliased`].
#[repr(transparent)]
pub struct Aliased<H: Free>(Owned<H>);

impl<H: Free> Aliased<H> {
    /// Gives the object up, to C as a rule.
    pub fn release(self) -> H {
        self.0.release()
    }
}

impl<H: Free> Deref for Aliased<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.0.0
    }
}

/// Takes over an object that a backend has just made.
fn own<H: Free>(new: Option<H>) -> Option<Owned<H>> {
    new.map(Owned)
}
