//! Typed access to a model's metadata.

use anyhow::{Context, Result, anyhow, ensure};
use ggml_gguf::{Header, Value};

/// A type that a metadata value can be read as. Converters differ in the widths that they write, so any will do.
pub trait FromValue: Sized + Clone {
    const DESCRIPTION: &'static str;

    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($ty:ty, $description:literal, $read:expr;)+) => {$(
        impl FromValue for $ty {
            const DESCRIPTION: &'static str = $description;

            fn from_value(value: &Value) -> Option<Self> {
                let read: fn(&Value) -> Option<Self> = $read;
                read(value)
            }
        }
    )+};
}

from_value! {
    usize, "a count", |value| value.to_integer::<u32>().map(|count| count as usize);
    i32, "an integer", |value| value.to_integer().or_else(|| value.get().map(u32::cast_signed));
    u64, "an integer", |value| value.to_integer().or_else(|| value.get().map(i64::cast_unsigned));
    f32, "a number", |value| value.get().or_else(|| value.get::<f64>().map(|wide| wide as f32));
    bool, "true or false", |value| value.get().or_else(|| value.to_integer::<i64>().map(|flag| flag != 0));
    String, "text", |value| value.as_text().map(ToString::to_string);
}

/// Looks keys up under the architecture's name, unless they are general or the tokenizer's.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub header: &'a Header,
    pub architecture: &'a str,
}

impl Keys<'_> {
    fn full_name(self, key: &str) -> String {
        let shared = ["general.", "tokenizer.", "split.", "adapter.", "xielu.", "lilicorr.", "prism."]
            .iter()
            .any(|group| key.starts_with(group));
        if shared { key.to_owned() } else { format!("{}.{key}", self.architecture) }
    }

    fn convert<T: FromValue>(self, key: &str, value: &Value) -> Result<T> {
        T::from_value(value)
            .ok_or_else(|| anyhow!("the key '{}' is {value}, not {}", self.full_name(key), T::DESCRIPTION))
    }

    pub fn optional<T: FromValue>(self, key: &str) -> Result<Option<T>> {
        self.header.get(self.full_name(key)).map(|value| self.convert(key, value)).transpose()
    }

    pub fn get<T: FromValue>(self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("the key '{}' is missing", self.full_name(key)))
    }

    pub fn or<T: FromValue>(self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A factor, for which files write 0 or nothing when they mean 1.
    pub fn factor(self, key: &str) -> Result<f32> {
        Ok(self.optional(key)?.filter(|&factor| factor != 0.0).unwrap_or(1.0))
    }

    /// The elements of an array. `None` if the key is missing or no array.
    pub fn list<T: FromValue>(self, key: &str) -> Result<Option<Vec<T>>> {
        let array = self.header.get(self.full_name(key)).and_then(Value::as_array);
        array.map(|array| array.iter().map(|element| self.convert(key, &element)).collect()).transpose()
    }

    pub fn required_list<T: FromValue>(self, key: &str) -> Result<Vec<T>> {
        self.list(key)?.with_context(|| format!("the array '{}' is missing", self.full_name(key)))
    }

    /// A value for each layer, from an array or from one value for all.
    pub fn per_layer<T: FromValue>(self, key: &str, n_layer: usize) -> Result<Option<Vec<T>>> {
        let Some(values) = self.list(key)? else { return Ok(self.optional(key)?.map(|one| vec![one; n_layer])) };
        let name = self.full_name(key);
        let len = values.len();
        ensure!(len == n_layer, "the key '{name}' has {len} values for {n_layer} layers");
        Ok(Some(values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_read_under_the_architecture_and_named_when_wrong() {
        let mut header = Header::default();
        header.set("tiny.heads", 4u64).unwrap();
        header.set("tiny.widths", vec![8i32, 16]).unwrap();
        header.set("tiny.depth", -1i32).unwrap();
        header.set("general.name", "t").unwrap();
        let keys = Keys { header: &header, architecture: "tiny" };

        assert_eq!(keys.per_layer::<usize>("heads", 2).unwrap(), Some(vec![4, 4]));
        assert_eq!(keys.per_layer::<usize>("widths", 2).unwrap(), Some(vec![8, 16]));
        assert_eq!(keys.get::<String>("general.name").unwrap(), "t");
        let message = |result: Result<usize>| result.unwrap_err().to_string();
        assert_eq!(message(keys.get("depth")), "the key 'tiny.depth' is -1, not a count");
        assert_eq!(message(keys.get("absent")), "the key 'tiny.absent' is missing");
        assert!(keys.per_layer::<usize>("widths", 3).is_err());
    }
}
