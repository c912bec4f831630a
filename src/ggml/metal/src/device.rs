//! An open GPU.

use ggml_gpu::Source;
use ggml_gpu::driver::{Error, Gpu, MemoryKind, Result};
use objc2::rc::{Retained, autoreleasepool};
use objc2_foundation::{NSError, NSString, ns_string};
use objc2_metal::{MTLCompileOptions, MTLComputePipelineState, MTLDevice, MTLLanguageVersion, MTLLibrary};

use crate::memory::{Allocation, Buffers};
use crate::queue::CommandQueue;
use crate::{Object, language};

pub type Pipeline = Object<dyn MTLComputePipelineState>;

pub struct Device {
    pub raw: Object<dyn MTLDevice>,
    pub buffers: Buffers,
}

impl Device {
    /// The system keeps what it has compiled on disk by itself.
    fn build(&self, source: &Source) -> std::result::Result<Pipeline, String> {
        let describe = |error: Retained<NSError>| error.localizedDescription().to_string();
        let options = MTLCompileOptions::new();
        // The default follows the SDK that the program was linked with, and later versions take more names.
        options.setLanguageVersion(MTLLanguageVersion::Version3_0);
        // Masks hold infinities, which fast math assumes away. The setting that replaces this one needs macOS 15.
        #[allow(deprecated)]
        options.setFastMathEnabled(false);
        let text = NSString::from_str(&language::text(source));
        let library = self.raw.newLibraryWithSource_options_error(&text, Some(&options)).map_err(describe)?;
        let function = library.newFunctionWithName(ns_string!("entry")).ok_or("it has no entry point")?;
        let pipeline = self.raw.newComputePipelineStateWithFunction_error(&function).map_err(describe)?;
        let threads = pipeline.maxTotalThreadsPerThreadgroup();
        let subgroup = pipeline.threadExecutionWidth();
        if threads < source.threads || subgroup != language::LIMITS.subgroup {
            return Err(format!("it can have {threads} threads in SIMD groups of {subgroup}"));
        }
        Ok(pipeline)
    }
}

impl Gpu for Device {
    type Memory = Allocation;
    type Pipeline = Pipeline;
    type Queue = CommandQueue;

    fn allocate(&'static self, size: usize, _: MemoryKind) -> Result<Allocation> {
        Allocation::new(self, size)
    }

    unsafe fn import(&'static self, memory: *mut [u8]) -> Result<Allocation> {
        // SAFETY: the caller keeps the memory valid until the result is dropped.
        unsafe { Allocation::over(self, memory) }
    }

    fn compile(&'static self, source: &Source) -> Result<Pipeline> {
        autoreleasepool(|_| self.build(source))
            .map_err(|cause| Error::Other(format!("{} does not compile: {cause}", source.file)))
    }

    fn queue(&'static self) -> Result<CommandQueue> {
        CommandQueue::new(self)
    }
}
