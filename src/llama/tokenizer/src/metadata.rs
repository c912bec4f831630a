//! Typed access to a model's keys.

use ggml_gguf::{Strings, Value};

use crate::Error;

#[derive(Clone, Copy)]
pub struct Metadata<'a>(pub &'a dyn Fn(&str) -> Option<&'a Value>);

impl<'a> Metadata<'a> {
    /// Converts `tokenizer.ggml.NAME` if it is there. `expected` says in words what `convert` accepts.
    pub fn read<T>(
        self,
        name: &str,
        expected: &'static str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let key = full_key(name);
        self.0(&key).map(|value| convert(value).ok_or(Error::BadKey { key, expected })).transpose()
    }

    pub fn string(self, name: &str) -> Result<Option<&'a str>, Error> {
        self.read(name, "a string", Value::as_str)
    }

    pub fn strings(self, name: &str) -> Result<Option<&'a Strings>, Error> {
        self.read(name, "an array of strings", |value| value.as_strings().filter(|all| all.len() < 1 << 31))
    }

    pub fn integer(self, name: &str) -> Result<Option<i64>, Error> {
        self.read(name, "an integer", Value::to_integer)
    }

    pub fn flag(self, name: &str, default: bool) -> Result<bool, Error> {
        Ok(self.read(name, "true or false", Value::get)?.unwrap_or(default))
    }

    /// A string of the `general` section, or an empty one.
    pub fn general(self, name: &str) -> &'a str {
        self.0(&format!("general.{name}")).and_then(Value::as_str).unwrap_or_default()
    }
}

fn full_key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

pub fn missing(name: &str) -> Error {
    Error::MissingKey(full_key(name))
}
