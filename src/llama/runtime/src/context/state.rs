//! Saving and restoring a context's state, in llama.cpp's formats.
//!
//! A whole state is the architecture's name and the memory. A sequence's is the memory alone, in a buffer after a
//! marker and the sequence's id. A file starts with a magic number, a version and the tokens of the prompt.

use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use memmap2::Mmap;

use super::Context;
use crate::memory::{Reader, Sink, StateScope, Writer};
use crate::replace_file;
use crate::storage::synchronize;

const SEQUENCE_MAGIC: u32 = 0xaf14_3cd8;
/// The magic number and version of a file with a whole state, and of one with a sequence's.
const SESSION_FILE: [u32; 2] = [u32::from_be_bytes(*b"ggsn"), 11];
const SEQUENCE_FILE: [u32; 2] = [u32::from_be_bytes(*b"ggsq"), 4];

#[derive(Clone, Copy, Debug, Default)]
pub struct StateOptions {
    /// `None` for the whole context. The id -1 stands for every sequence, in the format for one.
    pub seq_id: Option<i32>,
    /// Only what cannot be had again by removing later tokens.
    pub partial: bool,
    /// The tensor data stays on the devices, until the same sequence is next saved that way.
    pub on_device: bool,
}

/// An open state file.
pub struct StateFile {
    map: Mmap,
    seq_id: Option<i32>,
    pub tokens: Vec<i32>,
    /// Where the tokens end.
    pub header_len: usize,
}

impl StateFile {
    /// `seq_id` is the one to restore the file to, or `None` for a file with a whole state.
    pub fn open(path: &Path, seq_id: Option<i32>) -> Result<Self> {
        let open = || {
            // SAFETY: state files are replaced and never rewritten by us, and the mapping lasts for one call.
            let map = unsafe { Mmap::map(&File::open(path)?) }?;
            let mut input = Reader::new(&map);
            let [magic, version] = seq_id.map_or(SESSION_FILE, |_| SEQUENCE_FILE);
            let kind = seq_id.map_or("a whole state", |_| "a sequence's state");
            ensure!(input.get::<u32>()? == magic, "it is not {kind}");
            let found = input.get::<u32>()?;
            ensure!(
                found == version,
                "its format has version {found}, and Guanaco reads only version {version}. The file is left as it is: \
                 evaluate its prompt again, and save that"
            );
            let count = input.get::<u32>()? as usize;
            let tokens = input.bytes(4 * count)?.chunks_exact(4).map(bytemuck::pod_read_unaligned).collect();
            let header_len = map.len() - input.rest.len();
            Ok(Self { map, seq_id, tokens, header_len })
        };
        open().with_context(|| path.display().to_string())
    }
}

impl Context {
    fn state_scope(&self, options: StateOptions) -> Result<StateScope> {
        let seq_id = match (&self.memory, options.seq_id) {
            (Some(memory), Some(id)) if id != -1 => Some(memory.check_seq_id(id)?),
            _ => None,
        };
        Ok(StateScope { seq_id, is_partial: options.partial })
    }

    fn write_state(&self, out: &mut Writer<'_>, options: StateOptions) -> Result<()> {
        if options.seq_id.is_none() {
            out.put(&[self.model.architecture_name.len() as u32])?;
            out.put(self.model.architecture_name.as_bytes())?;
        }
        let scope = self.state_scope(options)?;
        match &self.memory {
            Some(memory) => memory.state_write(out, scope),
            None => Ok(()),
        }
    }

    fn write_buffer<'a>(&self, sink: Sink<'a>, options: StateOptions) -> Result<Writer<'a>> {
        let mut out = Writer::new(sink, options.on_device);
        if let Some(id) = options.seq_id {
            out.put(&[SEQUENCE_MAGIC, id.cast_unsigned()])?;
        }
        self.write_state(&mut out, options)?;
        Ok(out)
    }

    /// A state cannot record a pending K-shift, so that is applied first.
    fn flush_pending_work(&mut self) -> Result<()> {
        self.finish_work()?;
        self.apply_k_shifts()?;
        self.finish_work()
    }

    pub fn state_size(&self, options: StateOptions) -> Result<usize> {
        Ok(self.write_buffer(Sink::Count, options)?.len)
    }

    /// Returns the bytes written.
    pub fn save_state(&mut self, buffer: &mut [u8], options: StateOptions) -> Result<usize> {
        self.flush_pending_work()?;
        let Writer { len, snapshot, .. } = self.write_buffer(Sink::Buffer(buffer), options)?;
        synchronize(snapshot.iter().flatten().map(|copy| &copy.tensor))?;
        self.snapshots.extend(options.seq_id.zip(snapshot));
        Ok(len)
    }

    /// Returns the size of the file.
    pub fn save_state_file(&mut self, path: &Path, seq_id: Option<i32>, tokens: &[i32]) -> Result<usize> {
        self.flush_pending_work()?;
        replace_file(path, |file| {
            let mut out = Writer::new(Sink::File(file), false);
            out.put(&seq_id.map_or(SESSION_FILE, |_| SEQUENCE_FILE))?;
            out.put(&[u32::try_from(tokens.len())?])?;
            out.put(tokens)?;
            self.write_state(&mut out, StateOptions { seq_id, ..StateOptions::default() })?;
            Ok(out.len)
        })
    }

    /// Returns the bytes that are left over. If `exact`, there must be none.
    fn read_state(&mut self, bytes: &[u8], options: StateOptions, saved_as: Option<i32>, exact: bool) -> Result<usize> {
        self.finish_work()?;
        let mut input = Reader::new(bytes);
        if options.on_device {
            let snapshot = saved_as.and_then(|id| self.snapshots.get(&id));
            input.snapshot = Some(snapshot.context("this context has kept no data for the state")?);
        }
        if options.seq_id.is_none() {
            let len = input.get::<u32>()? as usize;
            let name = &self.model.architecture_name;
            ensure!(input.bytes(len)? == name.as_bytes(), "the state is not from a {name} model");
        }
        let scope = self.state_scope(options)?;
        let saved = self.memory.as_ref().map(|memory| memory.state_read(&mut input, scope)).transpose()?;
        ensure!(!exact || input.rest.is_empty(), "{} bytes follow the state", input.rest.len());
        if let (Some(memory), Some(saved)) = (&mut self.memory, saved) {
            memory.state_apply(saved)?;
        }
        Ok(input.rest.len())
    }

    /// Returns the bytes read.
    pub fn restore_state(&mut self, buffer: &[u8], options: StateOptions) -> Result<usize> {
        let mut input = Reader::new(buffer);
        let mut saved_as = None;
        if options.seq_id.is_some() {
            ensure!(input.get::<u32>()? == SEQUENCE_MAGIC, "this is not a sequence's state");
            saved_as = Some(input.get()?);
        }
        Ok(buffer.len() - self.read_state(input.rest, options, saved_as, false)?)
    }

    /// Returns the bytes read. Anything may follow a sequence's state.
    pub fn restore_state_file(&mut self, file: &StateFile) -> Result<usize> {
        let options = StateOptions { seq_id: file.seq_id, ..StateOptions::default() };
        Ok(file.map.len() - self.read_state(&file.map[file.header_len..], options, None, file.seq_id.is_none())?)
    }
}
