//! For tests only: a plug-in whose device, `Emulated0`, has Metal's limits and runs Metal's kernels in
//! `kernels/emulator`. All work is done at once. CUDA needs no such thing, as its own driver runs on a mock.

#[path = "../../metal/src/language.rs"]
mod language;

use std::ffi::{CString, c_char, c_void};
use std::ptr;

use ggml_gpu::Source;
use ggml_gpu::driver::*;

unsafe extern "C" {
    fn emulator_kernel(text: *const c_char, options: *const c_char) -> *mut c_void;
    fn emulator_launch(kernel: *mut c_void, grid: &[u32; 2], threads: u32, parameters: *const u8);
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> ggml_backend::Registration {
    ggml_gpu::plugin::share_log();
    ggml_gpu::family(c"Emulated", b"guanaco: emulate", || vec![Chip(facts())])
}

fn facts() -> Facts {
    Facts {
        description: c"Metal's kernels on the CPU".into(),
        driver: "the emulator".into(),
        pci_address: None,
        is_integrated: false,
        maps_files: true,
        largest_allocation: BYTES,
        limits: language::LIMITS,
    }
}

const BYTES: usize = 4 << 30;

struct Chip(Facts);

/// The device, its queues and their fences.
#[derive(Clone)]
struct Emulator;

impl Adapter for Chip {
    type Gpu = Emulator;

    fn facts(&self) -> &Facts {
        &self.0
    }

    fn memory(&self) -> (usize, usize) {
        (BYTES, BYTES)
    }

    fn open(&self) -> Result<Emulator> {
        Ok(Emulator)
    }
}

struct Bytes {
    address: usize,
    size: usize,
    _owned: Vec<u128>,
}

impl Bytes {
    fn at(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address + offset)
    }
}

impl Memory for Bytes {
    fn address(&self) -> u64 {
        self.address as u64
    }

    fn host(&self) -> Option<*mut u8> {
        Some(self.at(0))
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Gpu for Emulator {
    type Memory = Bytes;
    type Pipeline = usize;
    type Queue = Self;

    fn allocate(&'static self, size: usize, _: Place) -> Result<Bytes> {
        // Fresh memory holds NaNs.
        let mut words = if size <= BYTES { vec![u128::MAX; size / 16] } else { return Err(Error::OutOfMemory) };
        Ok(Bytes { address: words.as_mut_ptr().expose_provenance(), size, _owned: words })
    }

    unsafe fn import(&'static self, memory: *mut [u8]) -> Result<Bytes> {
        Ok(Bytes { address: memory.expose_provenance(), size: memory.len(), _owned: Vec::new() })
    }

    fn compile(&'static self, source: &Source) -> Result<usize> {
        let text = CString::new(language::text(source)).unwrap_or_default();
        // SAFETY: both are C strings.
        let kernel = unsafe { emulator_kernel(text.as_ptr(), c"-DMETAL".as_ptr()) }.expose_provenance();
        if kernel == 0 { Err(Error::Other(format!("{} does not compile", source.file))) } else { Ok(kernel) }
    }

    fn queue(&'static self) -> Result<Self> {
        Ok(Self)
    }
}

impl Queue<Self> for Emulator {
    type Recording = Vec<(usize, [u32; 2], u32, Vec<u8>)>;
    type Fence = Self;

    /// A wave runs backwards, which shows if its order matters.
    fn record(&mut self, waves: &[Wave<usize>]) -> Result<Self::Recording> {
        let launches = waves.iter().flat_map(|wave| wave.iter().rev());
        Ok(launches.map(|&(it, &kernel)| (kernel, it.grid, it.source.threads as u32, it.parameters.clone())).collect())
    }

    fn run(&mut self, recording: &Self::Recording) -> Result {
        for (kernel, grid, threads, parameters) in recording {
            // SAFETY: the parameters are those that the kernel was compiled for.
            unsafe { emulator_launch(ptr::with_exposed_provenance_mut(*kernel), grid, *threads, parameters.as_ptr()) };
        }
        Ok(())
    }

    fn copy(&mut self, from: Spot<Bytes>, to: Spot<Bytes>, len: usize) -> Result {
        // SAFETY: both ranges lie in their memory.
        unsafe { ptr::copy(from.memory.at(from.offset), to.memory.at(to.offset), len) };
        Ok(())
    }

    fn fill(&mut self, memory: &Bytes, value: u8) -> Result {
        // SAFETY: that is its size.
        unsafe { memory.at(0).write_bytes(value, memory.size) };
        Ok(())
    }

    fn mark(&mut self) -> Result<Self> {
        Ok(Self)
    }

    fn wait(&mut self, _: &Self) -> Result {
        Ok(())
    }
}

impl Fence for Emulator {
    fn wait(&self) -> Result {
        Ok(())
    }
}
