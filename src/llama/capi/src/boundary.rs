//! What every exported function does first and last: checking pointers, and turning failure into a value.

use std::any::type_name;
use std::ffi::{CStr, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::{ptr, slice};

use anyhow::{Context, Result, anyhow, ensure};
use ggml_abi::{CEnum, Enumeration};
use ggml_client::{Exception, catch};

/// Runs the body of an exported function. An error, a panic or a raised exception is logged under the function's
/// name, and gives `failure`.
pub(crate) fn guard<T, F: FnOnce() -> Result<T>>(failure: T, body: F) -> T {
    crate::logging::install();
    let outcome = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        Err(payload.downcast::<Exception>().map_or_else(|_| anyhow!("internal error"), |exception| anyhow!(*exception)))
    });
    outcome.unwrap_or_else(|error| {
        // A closure's type is named after the function that it is written in.
        let function = type_name::<F>().rsplit("::").find(|part| part.starts_with("llama_")).unwrap_or("libllama");
        log::error!("{function}: {error:#}");
        failure
    })
}

/// Calls a function of the program's. A C++ exception from it unwinds as a panic, to [`guard`].
pub(crate) fn call_back<T>(call: impl FnOnce() -> T) -> T {
    catch(call).unwrap_or_else(|exception| exception.raise())
}

/// A pointer that must not be null.
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.with_context(|| format!("{name} is NULL"))
}

/// An enumerator that must be in range.
pub(crate) fn known<E: Enumeration>(value: CEnum<E>, name: &str) -> Result<E> {
    value.get().with_context(|| format!("{name} cannot be {}", value.raw()))
}

/// A pointer from C to an object that several threads may hold. The header prints it as `T *`.
#[repr(transparent)]
pub struct Handle<T>(*mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Handle<T> {
    pub const NULL: Self = Self(ptr::null_mut());

    /// Gives an object to C, which ends its life with [`take`](Self::take).
    pub fn new(object: T) -> Self {
        Self(Box::into_raw(Box::new(object)))
    }

    /// # Safety
    /// `pointer` must be null, or valid for as long as the handle is used.
    pub unsafe fn from_raw(pointer: *const T) -> Self {
        Self(pointer.cast_mut())
    }

    pub fn as_ptr(self) -> *mut T {
        self.0
    }

    pub fn get(&self) -> Option<&T> {
        // SAFETY: C passes a handle that is null or live for the call, and `from_raw` asks the same of Rust.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// The handle must be null or come from [`new`](Self::new), and no copy may be used afterwards.
    pub unsafe fn take(self) -> Option<Box<T>> {
        // SAFETY: the pointer is from `Box::into_raw`, and the caller gives it up.
        (!self.0.is_null()).then(|| unsafe { Box::from_raw(self.0) })
    }
}

/// # Safety
/// `text` must be null or a C string that lasts for `'a`.
pub(crate) unsafe fn c_str<'a>(text: *const c_char, name: &str) -> Result<&'a CStr> {
    ensure!(!text.is_null(), "{name} is NULL");
    // SAFETY: `text` is not null, and so is a C string that lasts for `'a`.
    Ok(unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// As for [`c_str`].
pub(crate) unsafe fn path<'a>(text: *const c_char) -> Result<&'a Path> {
    // SAFETY: `text` is null or a C string that lasts for `'a`.
    Ok(ggml_os::path(unsafe { c_str(text, "the path") }?.to_bytes()))
}

fn checked_len<T>(data: *const T, len: impl TryInto<usize>, name: &str) -> Result<usize> {
    let len = len.try_into().ok().filter(|&len| len <= isize::MAX as usize / size_of::<T>().max(1));
    let len = len.with_context(|| format!("the length of {name} is out of range"))?;
    ensure!(len == 0 || !data.is_null(), "{name} is NULL");
    Ok(len)
}

/// An array, which may be null if it is empty.
///
/// # Safety
/// `data` must be null, or hold `len` elements that stay as they are for `'a`.
pub(crate) unsafe fn array<'a, T>(data: *const T, len: impl TryInto<usize>, name: &str) -> Result<&'a [T]> {
    let len = checked_len(data, len, name)?;
    // SAFETY: `data` is not null, and holds `len` elements that do not change.
    Ok(if len == 0 { &[] } else { unsafe { slice::from_raw_parts(data, len) } })
}

/// # Safety
/// `data` must be null, or hold `len` elements that nothing else uses for `'a`.
pub(crate) unsafe fn array_mut<'a, T>(data: *mut T, len: impl TryInto<usize>, name: &str) -> Result<&'a mut [T]> {
    let len = checked_len(data, len, name)?;
    // SAFETY: `data` is not null, and holds `len` elements that nothing else uses.
    Ok(if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(data, len) } })
}

/// The elements of an array before the first that `is_end`. A null array has none.
///
/// # Safety
/// `data` must be null, or hold such an element and stay as it is for `'a`.
pub(crate) unsafe fn terminated<'a, T>(data: *const T, is_end: impl Fn(&T) -> bool) -> &'a [T] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: every element up to the one that ends the array can be read.
    unsafe { slice::from_raw_parts(data, (0..).take_while(|&at| !is_end(&*data.add(at))).count()) }
}

/// Copies text as `snprintf` would: as much as fits, and then NUL. Returns the length of the whole, or -1 for no text.
///
/// # Safety
/// `buffer` must be null or have room for `size` bytes.
pub(crate) unsafe fn write_text(text: Option<&[u8]>, buffer: *mut c_char, size: usize) -> i32 {
    let bytes = text.unwrap_or_default();
    if !buffer.is_null() && size > 0 {
        let len = bytes.len().min(size - 1);
        // SAFETY: `len + 1` bytes fit.
        unsafe {
            ptr::copy(bytes.as_ptr(), buffer.cast(), len);
            buffer.add(len).write(0);
        }
    }
    text.map_or(-1, |text| i32::try_from(text.len()).unwrap_or(i32::MAX))
}
