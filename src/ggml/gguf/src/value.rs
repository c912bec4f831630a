//! Metadata values.

use std::collections::TryReserveError;
use std::ffi::{CStr, c_void};
use std::fmt;

use ggml_abi::gguf_type;

use crate::{Strings, Text};

/// A type of fixed size that a value or the elements of an array can have.
pub trait Element: Copy {
    const TYPE: gguf_type;

    /// The elements of an array of this type, or the one element of a scalar.
    fn elements(value: &Value) -> Option<&[Self]>;
}

/// The file's little-endian form of an element. A `bool` is one byte, and true unless that is 0.
trait Bytes: Sized {
    fn decode(bytes: &[u8]) -> Self;
    fn encode(self, out: &mut Vec<u8>);
}

macro_rules! little_endian {
    ($($number:ty)+) => {$(
        impl Bytes for $number {
            fn decode(bytes: &[u8]) -> Self {
                Self::from_le_bytes(bytes.try_into().expect("one element's bytes"))
            }

            fn encode(self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )+};
}

little_endian!(u8 i8 u16 i16 u32 i32 u64 i64 f32 f64);

impl Bytes for bool {
    fn decode(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }

    fn encode(self, out: &mut Vec<u8>) {
        out.push(self.into());
    }
}

fn decode_all<T: Bytes>(bytes: &[u8]) -> Result<Vec<T>, TryReserveError> {
    let mut elements = Vec::new();
    elements.try_reserve_exact(bytes.len() / size_of::<T>())?;
    elements.extend(bytes.chunks_exact(size_of::<T>()).map(T::decode));
    Ok(elements)
}

pub(crate) fn encode_string(bytes: &[u8], out: &mut Vec<u8>) {
    (bytes.len() as u64).encode(out);
    out.extend_from_slice(bytes);
}

macro_rules! values {
    ($($variant:ident($element:ty) = $ty:ident $name:literal,)+) => {
        /// A metadata value.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $($variant($element),)+
            String(Text),
            Array(Array),
        }

        /// An array of values. Arrays do not nest.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $($variant(Vec<$element>),)+
            String(Strings),
        }

        /// The short name of a type, such as `u32`.
        pub fn type_name(ty: gguf_type) -> &'static CStr {
            match ty {
                $(gguf_type::$ty => $name,)+
                gguf_type::STRING => c"str",
                gguf_type::ARRAY => c"arr",
            }
        }

        /// Bytes in a value. `None` for strings and arrays.
        pub fn type_size(ty: gguf_type) -> Option<usize> {
            match ty {
                $(gguf_type::$ty => Some(size_of::<$element>()),)+
                gguf_type::STRING | gguf_type::ARRAY => None,
            }
        }

        impl Value {
            pub fn ty(&self) -> gguf_type {
                match self {
                    $(Self::$variant(_) => gguf_type::$ty,)+
                    Self::String(_) => gguf_type::STRING,
                    Self::Array(_) => gguf_type::ARRAY,
                }
            }

            /// The address of the number or numbers, for C. `None` for strings.
            pub fn as_ptr(&self) -> Option<*const c_void> {
                match self {
                    $(Self::$variant(value) => Some(std::ptr::from_ref(value).cast()),)+
                    $(Self::Array(Array::$variant(values)) => Some(values.as_ptr().cast()),)+
                    Self::String(_) | Self::Array(Array::String(_)) => None,
                }
            }

            /// Appends the value without its type.
            pub(crate) fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(value) => value.encode(out),)+
                    Self::String(text) => encode_string(text.as_bytes(), out),
                    Self::Array(array) => {
                        (array.element_type() as i32).encode(out);
                        (array.len() as u64).encode(out);
                        match array {
                            $(Array::$variant(values) => for value in values {
                                value.encode(out);
                            },)+
                            Array::String(strings) => for string in strings.iter() {
                                encode_string(string, out);
                            },
                        }
                    }
                }
            }
        }

        /// Scalars as they are; an array as its type and length, such as `arr[str,32000]`.
        impl fmt::Display for Value {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => value.fmt(formatter),)+
                    Self::String(text) => text.fmt(formatter),
                    Self::Array(array) => {
                        write!(formatter, "arr[{},{}]", type_name(array.element_type()).to_string_lossy(), array.len())
                    }
                }
            }
        }

        impl Array {
            /// The array whose elements have these little-endian bytes. `None` for types of no fixed size.
            pub fn from_bytes(ty: gguf_type, bytes: &[u8]) -> Result<Option<Self>, TryReserveError> {
                Ok(match ty {
                    $(gguf_type::$ty => Some(Self::$variant(decode_all(bytes)?)),)+
                    gguf_type::STRING | gguf_type::ARRAY => None,
                })
            }

            pub fn element_type(&self) -> gguf_type {
                match self {
                    $(Self::$variant(_) => gguf_type::$ty,)+
                    Self::String(_) => gguf_type::STRING,
                }
            }

            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(values) => values.len(),)+
                    Self::String(strings) => strings.len(),
                }
            }

            /// A copy of one element.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self {
                    $(Self::$variant(values) => values.get(index).copied().map(Value::$variant),)+
                    Self::String(strings) => strings.get(index).map(Text::new).map(Value::String),
                }
            }
        }

        $(
            impl Element for $element {
                const TYPE: gguf_type = gguf_type::$ty;

                fn elements(value: &Value) -> Option<&[Self]> {
                    match value {
                        Value::$variant(value) => Some(std::slice::from_ref(value)),
                        Value::Array(Array::$variant(values)) => Some(values),
                        _ => None,
                    }
                }
            }

            impl From<$element> for Value {
                fn from(value: $element) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$element>> for Value {
                fn from(values: Vec<$element>) -> Self {
                    Self::Array(Array::$variant(values))
                }
            }
        )+
    };
}

values! {
    U8(u8) = UINT8 c"u8",
    I8(i8) = INT8 c"i8",
    U16(u16) = UINT16 c"u16",
    I16(i16) = INT16 c"i16",
    U32(u32) = UINT32 c"u32",
    I32(i32) = INT32 c"i32",
    U64(u64) = UINT64 c"u64",
    I64(i64) = INT64 c"i64",
    F32(f32) = FLOAT32 c"f32",
    F64(f64) = FLOAT64 c"f64",
    Bool(bool) = BOOL c"bool",
}

impl Array {
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies of the elements.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        (0..).map_while(|index| self.get(index))
    }
}

impl Value {
    /// A scalar of exactly this type.
    pub fn get<T: Element>(&self) -> Option<T> {
        if self.ty() == T::TYPE { Some(T::elements(self)?[0]) } else { None }
    }

    /// An array of exactly this type.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        if self.ty() == gguf_type::ARRAY { T::elements(self) } else { None }
    }

    /// An integer of any type, if it fits in `T`.
    pub fn to_integer<T: TryFrom<i128>>(&self) -> Option<T> {
        let wide: i128 = match *self {
            Self::U8(value) => value.into(),
            Self::I8(value) => value.into(),
            Self::U16(value) => value.into(),
            Self::I16(value) => value.into(),
            Self::U32(value) => value.into(),
            Self::I32(value) => value.into(),
            Self::U64(value) => value.into(),
            Self::I64(value) => value.into(),
            _ => return None,
        };
        wide.try_into().ok()
    }

    pub fn as_text(&self) -> Option<&Text> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// A string, if it is UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        self.as_text()?.as_str()
    }

    pub fn as_array(&self) -> Option<&Array> {
        if let Self::Array(array) = self { Some(array) } else { None }
    }

    pub fn as_strings(&self) -> Option<&Strings> {
        if let Self::Array(Array::String(strings)) = self { Some(strings) } else { None }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(Text::new(text))
    }
}

impl From<Strings> for Value {
    fn from(strings: Strings) -> Self {
        Self::Array(Array::String(strings))
    }
}
