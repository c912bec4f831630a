//! Reading a model's weights back: to a file, or as floats.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ggml_client::{Device, Stored, Type, sys};
use ggml_gguf::{Header, Writer};

use super::Model;
use crate::replace_file;
use crate::storage::zeroed;

const CHUNK_BYTES: usize = 8 << 20;

/// Whether reading it gives the bytes that the file has. llama.cpp's repacked weights cannot be read back, but ours
/// can.
fn is_readable(weight: &Stored) -> bool {
    let buffer_type = weight.storage().buffer_type();
    let can_read = |device: Device| device.buffer_type() == buffer_type || device.repack_row_chunk().is_some();
    buffer_type.is_host() || buffer_type.device().is_some_and(can_read)
}

impl Model {
    /// Reads from memory, where training may have changed a weight, or else from the file.
    fn read(&self, name: &str, loaded: Option<&Stored>, offset: usize, data: &mut [u8]) -> Result<()> {
        match loaded.filter(|weight| is_readable(weight) && weight.has_data()) {
            Some(weight) => weight.read(offset, data)?,
            None => self.file.read(self.file.tensor(name)?, offset, data)?,
        }
        Ok(())
    }

    /// Writes the model as one GGUF file.
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut header = Header::default();
        for (key, value) in self.file.header.entries().filter(|(key, _)| !key.as_bytes().starts_with(b"split.")) {
            header.set(key, value.clone())?;
        }
        let specs = self.tensor_specs();
        for spec in &specs {
            header.add_tensor(&spec.name, spec.ty, spec.shape)?;
        }
        let loaded: HashMap<_, _> =
            self.weights().into_iter().map(|weight| (weight.name().to_string(), weight)).collect();
        let mut staging = zeroed(CHUNK_BYTES)?;
        replace_file(path, |out| {
            let mut writer = Writer::new(out, &header)?;
            for (spec, info) in specs.iter().zip(header.tensors()) {
                for offset in (0..info.n_bytes.max(1)).step_by(CHUNK_BYTES) {
                    let chunk = &mut staging[..CHUNK_BYTES.min(info.n_bytes - offset)];
                    self.read(&spec.name, loaded.get(&spec.name).copied(), offset, chunk)?;
                    writer.write_part(chunk)?;
                }
            }
            Ok(writer.finish().map(drop)?)
        })
    }

    fn token_embd(&self) -> Result<(&str, &Stored)> {
        let body = self.body()?;
        let table = self.traits.token_embd.context("the model has no token embeddings")?;
        Ok((&body.definition.weights[table.0].tensor.name, &body.weights[table.0]))
    }

    /// The width of a token's embedding, and the number of tokens.
    pub fn token_embd_shape(&self) -> Result<[usize; 2]> {
        self.token_embd().map(|(_, table)| [table.shape()[0], table.shape()[1]])
    }

    /// Writes a token's row of the embedding table.
    pub fn token_embedding(&self, token: i32, out: &mut [f32]) -> Result<()> {
        let (name, table) = self.token_embd()?;
        let ty = table.ty();
        let [n_embd, n_vocab, ..] = table.shape();
        ensure!(usize::try_from(token).is_ok_and(|it| it < n_vocab), "there is no token {token}");
        assert_eq!(out.len(), n_embd);
        let offset = token as usize * ty.row_bytes(n_embd);
        if ty == Type::F32 {
            return self.read(name, Some(table), offset, bytemuck::cast_slice_mut(out));
        }
        let mut row = zeroed(ty.row_bytes(n_embd))?;
        self.read(name, Some(table), offset, &mut row)?;
        let decode = sys::ggml_get_type_traits(ty).to_float.with_context(|| format!("{ty} cannot be decoded"))?;
        // SAFETY: `row` is one encoded row, and `out` was checked to have room for its values.
        unsafe { decode(row.as_ptr().cast(), out.as_mut_ptr(), n_embd as i64) };
        Ok(())
    }
}
