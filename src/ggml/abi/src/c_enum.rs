//! Enums as they arrive from C.

use std::ffi::c_int;
use std::fmt;
use std::marker::PhantomData;

/// A `repr(C)` enum whose values can be listed. [`enumeration!`](crate::enumeration) implements it.
pub trait Enumeration: Copy + 'static {
    /// Every enumerator.
    const ALL: &'static [Self];

    /// The enumerator's value in C.
    fn to_int(self) -> c_int;

    /// The enumerator with this value, if there is one.
    fn from_int(value: c_int) -> Option<Self>;
}

/// Implements [`Enumeration`] from a list of variants. The compiler checks that the list is whole.
#[macro_export]
macro_rules! enumeration {
    ($name:ident: $($variant:ident)+) => {
        impl $crate::Enumeration for $name {
            const ALL: &'static [Self] = &[$(Self::$variant),+];

            #[inline]
            fn to_int(self) -> ::std::ffi::c_int {
                match self {
                    $(Self::$variant)|+ => self as ::std::ffi::c_int,
                }
            }

            #[inline]
            fn from_int(value: ::std::ffi::c_int) -> Option<Self> {
                match value {
                    $(_ if value == Self::$variant as ::std::ffi::c_int => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

/// [`enumeration!`](crate::enumeration), for an enum whose variants' names C can ask for.
#[macro_export]
macro_rules! named_enumeration {
    ($name:ident: $($variant:ident)+) => {
        $crate::enumeration!($name: $($variant)+);

        impl $name {
            pub const fn c_name(self) -> &'static ::std::ffi::CStr {
                let name = match self {
                    $(Self::$variant => concat!(stringify!($variant), "\0"),)+
                };
                match ::std::ffi::CStr::from_bytes_with_nul(name.as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                }
            }
        }
    };
}

/// What C passes where a header says `enum E`: any integer, which a Rust enum may not hold.
/// The headers print it as plain `E`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CEnum<E>(c_int, PhantomData<E>);

impl<E: Enumeration> CEnum<E> {
    pub const fn from_raw(value: c_int) -> Self {
        Self(value, PhantomData)
    }

    pub const fn raw(self) -> c_int {
        self.0
    }

    /// The enumerator, unless the integer is out of range.
    pub fn get(self) -> Option<E> {
        E::from_int(self.0)
    }
}

impl<E: Enumeration> From<E> for CEnum<E> {
    fn from(value: E) -> Self {
        Self::from_raw(value.to_int())
    }
}

impl<E: Enumeration> PartialEq<E> for CEnum<E> {
    fn eq(&self, other: &E) -> bool {
        self.0 == other.to_int()
    }
}

impl<E: Enumeration + fmt::Debug> fmt::Debug for CEnum<E> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.get() {
            Some(value) => value.fmt(formatter),
            None => self.0.fmt(formatter),
        }
    }
}
