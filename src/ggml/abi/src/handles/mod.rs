//! Safe handles to structs that C shares with us.
//!
//! C callers alias and change these structs freely, so a handle is a copyable pointer that never hands out a
//! reference to its struct: each method reads or writes a field through the pointer.

mod graph;
mod name;
mod shape;
mod tensor;

pub use graph::{Graph, Slot};
pub use name::Name;
pub use tensor::Tensor;

/// Declares a handle: a non-null pointer to `$raw` that can be copied, compared and sent to other threads.
/// `Option<Handle>` has the layout of a nullable pointer.
#[macro_export]
macro_rules! handle {
    ($(#[$doc:meta])* $visibility:vis struct $name:ident($raw:ty);) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        $visibility struct $name(::std::ptr::NonNull<$raw>);

        // SAFETY: whoever made the handle promised that uses from several threads do not race.
        unsafe impl Send for $name {}
        // SAFETY: as for `Send`.
        unsafe impl Sync for $name {}

        // SAFETY: `from_raw` demands that of its caller.
        unsafe impl $crate::Handle for $name {
            type Raw = $raw;

            #[inline]
            fn raw(&self) -> *mut $raw {
                self.0.as_ptr()
            }
        }

        impl $name {
            /// `None` for a null pointer.
            ///
            /// # Safety
            /// While the handle or a copy is in use, the pointer and all that it leads to must stay valid, and no
            /// thread may change any of that while another reads it.
            #[inline]
            pub unsafe fn from_raw(raw: *const $raw) -> Option<Self> {
                ::std::ptr::NonNull::new(raw.cast_mut()).map(Self)
            }

            #[inline]
            pub fn as_ptr(self) -> *mut $raw {
                self.0.as_ptr()
            }

            /// The pointer, or null for `None`.
            #[inline]
            pub fn ptr_or_null(handle: Option<Self>) -> *mut $raw {
                handle.map_or(::std::ptr::null_mut(), Self::as_ptr)
            }
        }
    };
}

/// A type that [`handle!`] has declared.
///
/// # Safety
/// The pointer must be valid, and no other thread may write through it.
pub unsafe trait Handle {
    type Raw;

    fn raw(&self) -> *mut Self::Raw;
}

// SAFETY: the pointer is that of a handle.
unsafe impl<H: Handle> Handle for &H {
    type Raw = H::Raw;

    #[inline]
    fn raw(&self) -> *mut H::Raw {
        H::raw(self)
    }
}

/// Copies a field out of the struct behind a [`Handle`].
#[macro_export]
macro_rules! field {
    ($handle:ident . $($name:ident).+ $([$index:ident])?) => {{
        let raw = $crate::Handle::raw(&$handle);
        $(let _: usize = $index;)?
        // SAFETY: `Handle` promises a valid pointer, and an index is checked against the array's length.
        unsafe { (*raw).$($name).+ $([$index])? }
    }};
}
