//! Typed access to config.json.

use anyhow::{Context, Result};
use serde_json::Value as Json;

/// A key is a path such as `rope_scaling/factor`. Keys separated by `|` are tried in order, and null counts as absent.
pub struct Config(Json);

impl Config {
    pub fn new(json: Json) -> Self {
        Self(json)
    }

    pub fn get(&self, keys: &str) -> Option<&Json> {
        keys.split('|').find_map(|key| self.0.pointer(&format!("/{key}")).filter(|value| !value.is_null()))
    }

    fn read<'a, T>(&'a self, keys: &str, expected: &str, convert: impl Fn(&'a Json) -> Option<T>) -> Result<Option<T>> {
        let Some((key, value)) = keys.split('|').find_map(|key| Some((key, self.get(key)?))) else { return Ok(None) };
        convert(value).map(Some).with_context(|| format!("config.json: '{key}' must be {expected}, not {value}"))
    }

    pub fn count(&self, keys: &str) -> Result<Option<u32>> {
        let whole = |number: &f64| number.fract() == 0.0 && (1.0..=u32::MAX.into()).contains(number);
        self.read(keys, "a whole number above 0", |value| Some(value.as_f64().filter(whole)? as u32))
    }

    pub fn number(&self, keys: &str) -> Result<Option<f32>> {
        self.read(keys, "a number", |value| Some(value.as_f64()? as f32))
    }

    pub fn flag(&self, keys: &str) -> Result<Option<bool>> {
        self.read(keys, "true or false", Json::as_bool)
    }

    pub fn text(&self, keys: &str) -> Result<Option<&str>> {
        self.read(keys, "a string", Json::as_str)
    }

    /// Reads a key that must be there, with one of the methods above.
    pub fn required<T>(&self, read: fn(&Self, &str) -> Result<Option<T>>, keys: &str) -> Result<T> {
        read(self, keys)?.with_context(|| format!("config.json has no '{}'", keys.split('|').next().unwrap_or(keys)))
    }
}
