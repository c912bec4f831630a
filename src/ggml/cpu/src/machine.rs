//! Which instruction set this process computes with.

use std::sync::LazyLock;

use ggml_simd::{InstructionSet, Kernels};

/// Names the fastest instruction set that may be used.
pub const CAP_VARIABLE: &str = "GUANACO_MAX_ISA";

/// Each instruction set with kernels on this target, its name, and whether this CPU has it.
fn known() -> Vec<(InstructionSet, &'static str, bool)> {
    let mut sets = vec![(InstructionSet::Portable, "portable", true)];
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") && has!("avx512vnni");
        sets.extend([
            (InstructionSet::Avx2, "avx2", avx2),
            (InstructionSet::AvxVnni, "avx-vnni", avx2 && has!("avxvnni")),
            (InstructionSet::Avx512, "avx512", avx2 && avx512),
        ]);
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::is_aarch64_feature_detected as has;
        sets.extend([
            (InstructionSet::Neon, "neon", true),
            (InstructionSet::NeonDotprod, "dotprod", has!("dotprod")),
            (InstructionSet::NeonI8mm, "i8mm", has!("dotprod") && has!("i8mm")),
        ]);
    }
    sets
}

/// An instruction set that this CPU has, with its kernels.
pub struct Machine {
    set: InstructionSet,
    pub name: &'static str,
    pub kernels: Kernels,
}

impl Machine {
    /// All that this CPU can run, the fastest last.
    pub fn all() -> impl Iterator<Item = Self> {
        known().into_iter().filter(|&(_, _, is_present)| is_present).map(|(set, name, _)| {
            // SAFETY: the CPU has the set.
            Self { set, name, kernels: unsafe { Kernels::new(set) } }
        })
    }

    /// The fastest that [`CAP_VARIABLE`] allows.
    pub fn current() -> &'static Self {
        static CURRENT: LazyLock<Machine> = LazyLock::new(|| {
            let wanted = std::env::var(CAP_VARIABLE).unwrap_or_default();
            let cap = known().into_iter().find(|(_, name, _)| name.eq_ignore_ascii_case(&wanted));
            if cap.is_none() && !wanted.is_empty() {
                let names: Vec<_> = known().into_iter().map(|(_, name, _)| name).collect();
                ggml_backend::warn!("{CAP_VARIABLE}={wanted:?} is ignored: it is none of {}", names.join(", "));
            }
            let allowed = Machine::all().filter(|machine| cap.is_none_or(|(cap, ..)| machine.set <= cap));
            allowed.last().expect("the portable kernels run anywhere")
        });
        &CURRENT
    }
}

/// The kernels of [`Machine::current`].
#[inline]
pub fn kernels() -> &'static Kernels {
    &Machine::current().kernels
}

/// Evaluates an expression of plain Rust, compiled once for each width of vectors, with the widest that is allowed.
/// Only what is inlined into it gains, so the functions it calls must be `#[inline(always)]`.
///
/// The compiler neither reorders nor fuses float operations, so every version gives the same bits.
macro_rules! vectorized {
    ($($body:tt)*) => {
        $crate::machine::run_vectorized(#[inline(always)] || { $($body)* })
    };
}

/// What [`vectorized!`] calls.
#[inline(always)]
pub fn run_vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        match Machine::current().set {
            // SAFETY: a `Machine` exists only for a set that the CPU has.
            InstructionSet::Avx512 => return unsafe { with_avx512(body) },
            // SAFETY: as above.
            InstructionSet::Avx2 | InstructionSet::AvxVnni => return unsafe { with_avx2(body) },
            InstructionSet::Portable => {}
        }
    }
    body()
}
