//! Before a device is offered, its main kernels are compared with the CPU.
//!
//! The kernels are compiled by the user's driver for the user's GPU, and a fault of either gives wrong numbers without
//! any error. The verdict is kept on disk, so only the first process pays for it.

mod cases;

use ggml_backend::{BufferType, transfer, warn};
use ggml_core::{Context, alloc, graph};

use super::backend::GpuBackend;
use super::buffer::GpuBufferType;
use super::device::LazyDevice;
use crate::disk_cache::CacheFile;
use crate::driver::{Adapter, Error, Limits, MemoryKind};
use crate::lower::Target;
use crate::source;

/// A failure holds its cause.
#[derive(Debug, PartialEq)]
enum Verdict {
    Passed,
    TensorCoresFailed(String),
    Failed(String),
}

impl Verdict {
    fn encode(&self) -> String {
        match self {
            Self::Passed => "passed:".into(),
            Self::TensorCoresFailed(cause) => format!("tensor cores failed:{cause}"),
            Self::Failed(cause) => format!("failed:{cause}"),
        }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        match str::from_utf8(bytes).ok()?.split_once(':')? {
            ("passed", _) => Some(Self::Passed),
            ("tensor cores failed", cause) => Some(Self::TensorCoresFailed(cause.into())),
            ("failed", cause) => Some(Self::Failed(cause.into())),
            _ => None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{case} differs from the CPU by {error:.0e}, where rounding explains {tolerance:.0e}")]
    Wrong { case: String, error: f64, tolerance: f64 },
    #[error(transparent)]
    Driver(#[from] Error),
}

impl Failure {
    /// A compiler's message has many lines.
    fn first_line(&self) -> String {
        self.to_string().lines().next().unwrap_or_default().into()
    }
}

fn without_tensor_cores(limits: Limits) -> Limits {
    Limits { tensor_cores: None, has_int8_tensor_cores: false, ..limits }
}

/// The limits within which a device computes correctly. `None`, after one line in the log, if it does not.
pub fn usable_limits<A: Adapter>(lazy: &'static LazyDevice<A>) -> Option<Limits> {
    let properties = lazy.adapter.properties();
    let device = (&properties.description, &properties.pci_address, &properties.driver, properties.limits);
    let key = format!("self-test {} {:x} {device:?}", env!("CARGO_PKG_VERSION"), source::fingerprint(&[]));
    let description = properties.description.to_string_lossy();
    let backend_name = lazy.backend_name.to_string_lossy();
    match verdict(lazy, &CacheFile::new(&key)) {
        // Faulty tensor cores may have taken the device with them. The next process will not try them.
        Verdict::TensorCoresFailed(cause) if lazy.is_lost() => {
            warn!("{backend_name} is not used on {description}, which was lost in the self-test: {cause}");
            None
        }
        Verdict::Passed => Some(properties.limits),
        Verdict::TensorCoresFailed(cause) => {
            warn!(
                "{backend_name} does without tensor cores on {description}, since they failed the self-test: {cause}"
            );
            Some(without_tensor_cores(properties.limits))
        }
        Verdict::Failed(cause) => {
            warn!("{backend_name} is not used on {description}, which failed the self-test: {cause}");
            None
        }
    }
}

/// Runs the test, unless the cache has its verdict. What another try may change, such as a lack of memory, is not kept.
fn verdict<A: Adapter>(lazy: &'static LazyDevice<A>, cached: &CacheFile) -> Verdict {
    if let Some(known) = cached.read().as_deref().and_then(Verdict::decode) {
        return known;
    }
    let limits = lazy.adapter.properties().limits;
    let verdict = match compare(lazy, without_tensor_cores(limits), cases::all) {
        Err(failure @ Failure::Driver(_)) => return Verdict::Failed(failure.first_line()),
        Err(failure) => Verdict::Failed(failure.first_line()),
        Ok(()) if limits.tensor_cores.is_none() => Verdict::Passed,
        Ok(()) => match compare(lazy, limits, cases::for_tensor_cores) {
            Ok(()) => Verdict::Passed,
            Err(failure @ Failure::Driver(Error::OutOfMemory | Error::Interrupted(_))) => {
                return Verdict::TensorCoresFailed(failure.first_line());
            }
            Err(failure) => Verdict::TensorCoresFailed(failure.first_line()),
        },
    };
    cached.write(verdict.encode().as_bytes());
    verdict
}

/// All cases are one graph, so that their kernels are compiled in parallel.
fn compare<A: Adapter>(
    lazy: &'static LazyDevice<A>,
    limits: Limits,
    add_cases: fn(&mut cases::Builder),
) -> Result<(), Failure> {
    let device = lazy.open()?;
    let context = Context::new(1 << 20, true).ok_or(Error::OutOfMemory)?;
    // SAFETY: its tensors and graph are used only by locals below, which are dropped first.
    let context = unsafe { context.aliased() };
    let mut builder = cases::Builder::new(*context);
    add_cases(&mut builder);
    let graph = context.graph(256, false);
    for case in &builder.cases {
        graph::expand(graph, case.result);
    }

    let memory = BufferType::new(None, GpuBufferType { lazy, name: lazy.name.clone(), kind: MemoryKind::Device });
    // SAFETY: the tensors are not used after the buffer is dropped, as this function returns.
    let buffer = unsafe { alloc::allocate_context(*context, memory) }.ok_or(Error::OutOfMemory)?;
    // With one core, small operands already get the large tiles, and attention is split.
    let target = Target { limits: Limits { cores: 1, ..limits }, is_invariant: false, driver_kernels: None };
    let backend = GpuBackend::new(device, target, None)?;
    // Twice, since a driver may replay a graph in another way than it first runs it.
    for _ in 0..2 {
        // As floats these bytes are NaN, so a result that is not written shows.
        buffer.clear(0xff);
        for operand in &builder.operands {
            transfer::write(operand.tensor, 0, &operand.bytes);
        }
        backend.run_to_the_end(graph)?;
        for case in &builder.cases {
            let mut bytes = vec![0; case.result.n_bytes()];
            transfer::read(case.result, 0, &mut bytes);
            device.check()?;
            let error = case.error(&bytes);
            if error.is_nan() || error > case.tolerance {
                return Err(Failure::Wrong { case: case.name.clone(), error, tolerance: case.tolerance });
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_survives_the_disk() {
        let cause = || "a cause: with a colon".to_owned();
        for verdict in [Verdict::Passed, Verdict::TensorCoresFailed(cause()), Verdict::Failed(cause())] {
            assert_eq!(Verdict::decode(verdict.encode().as_bytes()), Some(verdict));
        }
        assert_eq!(Verdict::decode(b"something else:"), None);
    }
}
