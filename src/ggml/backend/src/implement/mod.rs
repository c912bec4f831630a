//! Writing a backend in Rust.
//!
//! Implement a trait, and give the value to its handle's `new`. `downcast` gets it back from the handle, and gives
//! `None` for anybody else's. Methods receive their own handle as `this` where they make objects that point back
//! to it. Registrations, devices and buffer types are never freed, so make each once.
//!
//! A panic in a method that has a failure value gives that value, and in any other it aborts. It must not leave the
//! backend: a plug-in has its own copy of `std`, whose panics libggml cannot catch.

use std::any::Any;
use std::ffi::c_void;

use ggml_abi::{CEnum, ggml_status};

use crate::Status;

/// Defines the functions of a table. In each body `$this` is the handle, and `$object` the trait object in its
/// `context`. Arguments are written as the Rust types that share the C types' layout. An exception from another
/// backend, which the object may call, passes through.
macro_rules! table {
    ($handle:ty, $trait:path, $this:ident, $object:ident; $(fn $name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)? $body:block)+) => {
        $(
            // Not inlined, so that its address is unique and can identify our objects.
            #[inline(never)]
            extern "C-unwind" fn $name($this: $handle, $($argument: $ty),*) $(-> $result)? {
                let _guard = $crate::abort::PanicGuard::new(concat!(stringify!($trait), "::", stringify!($name)));
                // SAFETY: only `new` installs this function, and it puts such a box in the context.
                let $object = unsafe { &**ggml_abi::field!($this.context).cast::<Box<dyn $trait>>() };
                $body
            }
        )+

        impl $handle {
            /// The value given to `new`, if the handle comes from there and the value is a `T`.
            pub fn downcast<T: $trait>(&self) -> Option<&T> {
                self.implementation().and_then(|object| super::downcast(object))
            }

            pub(crate) fn implementation(&self) -> Option<&dyn $trait> {
                let is_ours = self.is_implemented_here();
                let context = ggml_abi::field!(self.context).cast::<Box<dyn $trait>>();
                // SAFETY: as in the table's functions.
                is_ours.then(|| unsafe { &**context })
            }
        }
    };
}

/// A function from [`table!`] as a table's entry.
macro_rules! entry {
    ($function:ident) => {
        // SAFETY: handles are transparent pointers, which the interface never passes as null, and a function that
        // takes any other pointer vouches for its use.
        Some(unsafe { $crate::implement::erase($function as *const ()) })
    };
}

pub(crate) use entry;

mod backend;
mod buffer;
mod device;

pub use backend::{BackendImpl, EventImpl};
pub use buffer::{BufferImpl, BufferTypeImpl};
pub use device::{DeviceImpl, RegistrationImpl};

/// # Safety
/// `F` must be a function pointer whose signature is compatible with the function's.
pub(crate) unsafe fn erase<F: Copy>(function: *const ()) -> F {
    const { assert!(size_of::<F>() == size_of::<*const ()>()) };
    // SAFETY: `F` is a function pointer with a compatible signature.
    unsafe { std::mem::transmute_copy(&function) }
}

/// Whether a table's entry is this function.
fn is<F: Copy>(entry: Option<F>, function: *const ()) -> bool {
    const { assert!(size_of::<F>() == size_of::<*const ()>()) };
    // SAFETY: any function pointer can be read as an address.
    entry.is_some_and(|entry| unsafe { std::mem::transmute_copy::<F, *const ()>(&entry) } == function)
}

fn downcast<T: Any>(object: &dyn Any) -> Option<&T> {
    object.downcast_ref()
}

/// A thin pointer to a trait object.
fn context<T: ?Sized>(object: Box<T>) -> *mut c_void {
    Box::into_raw(Box::new(object)).cast()
}

/// # Safety
/// The pointer must come from [`context`] with this `T`, and not be used again.
unsafe fn free_context<T: ?Sized>(context: *mut c_void) {
    // SAFETY: `context` made this box, and the caller is done with it.
    drop(unsafe { Box::from_raw(context.cast::<Box<T>>()) });
}

/// A status as C has it.
pub fn raw_status(status: Status) -> CEnum<ggml_status> {
    status.err().unwrap_or(ggml_status::SUCCESS).into()
}

/// The handle for a struct of ours, which now lives on the heap.
macro_rules! leak {
    ($handle:ty, $raw:expr) => {{
        let raw = Box::into_raw(Box::new($raw));
        // SAFETY: the struct is complete, and stays until its own `free`.
        unsafe { <$handle>::from_raw(raw) }.expect("a box is not null")
    }};
}

use leak;
