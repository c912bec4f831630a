//! The types in which arguments arrive from C.
//!
//! Only a C caller can make them, and by passing one it promises that the pointer is null or valid. The header
//! generator prints each as the pointer type that it stands for.

use std::ffi::{CStr, c_char};
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::ptr::NonNull;
use std::slice;

use ggml_abi::{CEnum, Enumeration};
use ggml_backend::{abort, require};

/// A handle or reference that must not be null. Using it checks that.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Arg<H>(Option<H>);

/// The same, where the header says `const`.
pub type ConstArg<H> = Arg<H>;

/// A handle that may be null, where the header says `const`.
pub type ConstOption<H> = Option<H>;

#[cold]
#[track_caller]
fn null<H>() -> ! {
    abort!("NULL was passed for a {}", std::any::type_name::<H>())
}

impl<H> Deref for Arg<H> {
    type Target = H;

    #[inline]
    #[track_caller]
    fn deref(&self) -> &H {
        let Some(handle) = &self.0 else { null::<H>() };
        handle
    }
}

impl<H> DerefMut for Arg<H> {
    #[inline]
    #[track_caller]
    fn deref_mut(&mut self) -> &mut H {
        let Some(handle) = &mut self.0 else { null::<H>() };
        handle
    }
}

/// A C string that lasts for the call.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(NonNull<c_char>);

impl Text {
    pub fn c_str(&self) -> &CStr {
        // SAFETY: only C makes a `Text`, from a string that lasts for the call.
        unsafe { CStr::from_ptr(self.0.as_ptr()) }
    }

    pub fn bytes(&self) -> &[u8] {
        self.c_str().to_bytes()
    }

    pub fn path(&self) -> &Path {
        ggml_os::path(self.bytes())
    }
}

/// The enumerator that C passed.
#[inline]
#[track_caller]
pub fn known<E: Enumeration>(value: CEnum<E>) -> E {
    let Some(known) = value.get() else { abort!("{} is not a value of {}", value.raw(), std::any::type_name::<E>()) };
    known
}

/// A count or an index, which C passed in a signed type.
#[inline]
#[track_caller]
pub fn size(value: impl Into<i64>) -> usize {
    let value = value.into();
    require!(value >= 0, "{value} was passed for a count or an index");
    value as usize
}

/// A shape of up to four dimensions.
#[inline]
#[track_caller]
pub fn shape(lengths: &[i64]) -> [usize; 4] {
    require!((1..=4).contains(&lengths.len()) && lengths.iter().all(|&len| len >= 0), "{lengths:?} is not a shape");
    std::array::from_fn(|dim| lengths.get(dim).map_or(1, |&len| len as usize))
}

/// # Safety
/// Unless `len` is 0, `data` must be null or point to that many values, which last and do not change for `'a`.
#[track_caller]
pub unsafe fn array<'a, T>(data: *const T, len: usize) -> &'a [T] {
    require!(len == 0 || !data.is_null(), "NULL was passed for an array of {len}");
    // SAFETY: `data` is not null, and points to `len` values that do not change for `'a`.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(data, len) } }
}

/// # Safety
/// As for [`array`], and nothing else may use the values for `'a`.
#[track_caller]
pub unsafe fn array_mut<'a, T>(data: *mut T, len: usize) -> &'a mut [T] {
    require!(len == 0 || !data.is_null(), "NULL was passed for an array of {len}");
    // SAFETY: `data` is not null, and points to `len` values that nothing else uses for `'a`.
    if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(data, len) } }
}

/// The handles in an array of pointers, none of which may be null.
///
/// # Safety
/// As for [`array`], and `H` must be the handle for `P`.
#[track_caller]
pub unsafe fn handles<H: Copy, P>(data: *const P, len: usize) -> Vec<H> {
    const { assert!(size_of::<Arg<H>>() == size_of::<P>()) };
    // SAFETY: `data` points to `len` pointers, each null or valid, and `Arg<H>` has their layout.
    unsafe { array(data.cast::<Arg<H>>(), len) }.iter().map(|handle| **handle).collect()
}

/// Stores a result for the caller, if it has a place for it.
pub fn store<T>(place: Out<T>, value: T) {
    if let Some(place) = place {
        place.write(value);
    }
}

/// A place for a result, or null.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;
