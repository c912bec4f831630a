//! For tests only: a plug-in whose device, `Emulated0`, has Metal's limits and runs Metal's kernels in
//! `kernels/emulator`. All work is done at once. CUDA needs no such thing, as its own driver runs on a mock.
//!
//! `EMULATOR_SUBGROUP=64` gives it the subgroups of AMD's GCN and of Adreno, which no software driver of Vulkan has.

#[path = "../../metal/src/language.rs"]
mod language;

use std::ffi::{CString, c_char, c_void};
use std::ptr;

use ggml_gpu::Source;
use ggml_gpu::driver::*;

unsafe extern "C" {
    fn emulator_kernel(text: *const c_char, options: *const c_char) -> *mut c_void;
    fn emulator_launch(
        kernel: *mut c_void,
        grid: &[u32; 2],
        threads: u32,
        dynamic_shared_bytes: u32,
        parameters: *const u8,
    );
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> ggml_backend::Registration {
    ggml_gpu::plugin::share_log();
    ggml_gpu::registration(c"Emulated", b"guanaco: emulate", || vec![PhysicalDevice(properties())])
}

fn properties() -> Properties {
    Properties {
        description: c"Metal's kernels on the CPU".into(),
        driver: "the emulator".into(),
        pci_address: None,
        is_integrated: false,
        maps_files: true,
        max_allocation: BYTES,
        limits: Limits { subgroup: subgroup(), ..language::LIMITS },
    }
}

fn subgroup() -> usize {
    std::env::var("EMULATOR_SUBGROUP").map_or(language::LIMITS.subgroup, |size| size.parse().expect("it is 32 or 64"))
}

const BYTES: usize = 4 << 30;

struct PhysicalDevice(Properties);

/// The device, its queues and their fences.
#[derive(Clone)]
struct Emulator;

impl Adapter for PhysicalDevice {
    type Gpu = Emulator;

    fn properties(&self) -> &Properties {
        &self.0
    }

    fn memory(&self) -> (usize, usize) {
        (BYTES, BYTES)
    }

    fn open(&self) -> Result<Emulator> {
        Ok(Emulator)
    }

    fn offers_pinned_memory(&self) -> bool {
        false
    }
}

struct Allocation {
    address: usize,
    size: usize,
    _owned: Vec<u128>,
}

impl Allocation {
    fn at(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address + offset)
    }
}

impl Memory for Allocation {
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
    type Memory = Allocation;
    type Pipeline = usize;
    type Queue = Self;

    fn allocate(&'static self, size: usize, _: MemoryKind) -> Result<Allocation> {
        // Fresh memory holds NaNs.
        let mut words = if size <= BYTES { vec![u128::MAX; size / 16] } else { return Err(Error::OutOfMemory) };
        Ok(Allocation { address: words.as_mut_ptr().expose_provenance(), size, _owned: words })
    }

    unsafe fn import(&'static self, memory: *mut [u8]) -> Result<Allocation> {
        Ok(Allocation { address: memory.expose_provenance(), size: memory.len(), _owned: Vec::new() })
    }

    fn compile(&'static self, source: &Source) -> Result<usize> {
        let text = CString::new(language::text(source)).unwrap_or_default();
        let options = CString::new(format!("-DMETAL -DEMULATED_SUBGROUP={}", subgroup())).unwrap_or_default();
        // SAFETY: both are C strings.
        let kernel = unsafe { emulator_kernel(text.as_ptr(), options.as_ptr()) }.expose_provenance();
        if kernel == 0 { Err(Error::Other(format!("{} does not compile", source.file))) } else { Ok(kernel) }
    }

    fn queue(&'static self) -> Result<Self> {
        Ok(Self)
    }
}

struct Dispatch {
    kernel: usize,
    grid: [u32; 2],
    threads: u32,
    parameters: Vec<u8>,
}

impl Queue<Self> for Emulator {
    type Recording = Vec<Dispatch>;
    type Fence = Self;

    /// A set runs backwards, which shows if its order matters.
    fn record(&mut self, sets: &[ConcurrentSet<usize>]) -> Result<Self::Recording> {
        let launches = sets.iter().flat_map(|set| set.iter().rev());
        let dispatches = launches.map(|&CompiledLaunch { launch, pipeline }| Dispatch {
            kernel: *pipeline,
            grid: launch.grid,
            threads: launch.source.threads as u32,
            parameters: launch.parameters.clone(),
        });
        Ok(dispatches.collect())
    }

    unsafe fn run(&mut self, recording: &Self::Recording) -> Result {
        for Dispatch { kernel, grid, threads, parameters } in recording {
            // SAFETY: the parameters are those that the kernel was compiled for, and the caller keeps what they
            // address.
            unsafe {
                emulator_launch(ptr::with_exposed_provenance_mut(*kernel), grid, *threads, 0, parameters.as_ptr())
            };
        }
        Ok(())
    }

    unsafe fn copy(&mut self, from: MemoryPtr<Allocation>, to: MemoryPtr<Allocation>, len: usize) -> Result {
        // SAFETY: the caller promises that both ranges lie in their memory.
        unsafe { ptr::copy(from.memory.at(from.offset), to.memory.at(to.offset), len) };
        Ok(())
    }

    unsafe fn fill(&mut self, memory: &Allocation, value: u8) -> Result {
        // SAFETY: the range is the whole memory.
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
