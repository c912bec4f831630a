//! Which instruction set this process computes with.

use std::sync::LazyLock;

use ggml_simd::{InstructionSet, Kernels};

/// Names the fastest instruction set that may be used.
pub const MAX_ISA_VARIABLE: &str = "GUANACO_MAX_ISA";

/// An instruction set with kernels on this target.
struct Known {
    set: InstructionSet,
    name: &'static str,
    /// Whether this CPU has it.
    is_present: bool,
}

fn known() -> Vec<Known> {
    let mut sets = vec![Known { set: InstructionSet::Portable, name: "portable", is_present: true }];
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") && has!("avx512vnni");
        sets.extend([
            Known { set: InstructionSet::Avx2, name: "avx2", is_present: avx2 },
            Known { set: InstructionSet::AvxVnni, name: "avx-vnni", is_present: avx2 && has!("avxvnni") },
            Known { set: InstructionSet::Avx512, name: "avx512", is_present: avx2 && avx512 },
        ]);
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::is_aarch64_feature_detected as has;
        sets.extend([
            Known { set: InstructionSet::Neon, name: "neon", is_present: true },
            Known { set: InstructionSet::NeonDotprod, name: "dotprod", is_present: has!("dotprod") },
            Known { set: InstructionSet::NeonI8mm, name: "i8mm", is_present: has!("dotprod") && has!("i8mm") },
        ]);
    }
    sets
}

/// An instruction set that this CPU has, with its kernels.
pub struct Isa {
    set: InstructionSet,
    pub name: &'static str,
    pub kernels: Kernels,
}

impl Isa {
    /// All that this CPU can run, the fastest last.
    pub fn all() -> impl Iterator<Item = Self> {
        known().into_iter().filter(|known| known.is_present).map(|Known { set, name, .. }| {
            // SAFETY: the CPU has the set.
            Self { set, name, kernels: unsafe { Kernels::new(set) } }
        })
    }

    /// The fastest that [`MAX_ISA_VARIABLE`] allows.
    pub fn current() -> &'static Self {
        static CURRENT: LazyLock<Isa> = LazyLock::new(|| {
            let wanted = std::env::var(MAX_ISA_VARIABLE).unwrap_or_default();
            let cap = known().into_iter().find(|known| known.name.eq_ignore_ascii_case(&wanted));
            if cap.is_none() && !wanted.is_empty() {
                let names: Vec<_> = known().into_iter().map(|known| known.name).collect();
                ggml_backend::warn!("{MAX_ISA_VARIABLE}={wanted:?} is ignored: it is none of {}", names.join(", "));
            }
            let allowed = Isa::all().filter(|isa| cap.as_ref().is_none_or(|cap| isa.set <= cap.set));
            allowed.last().expect("the portable kernels run anywhere")
        });
        &CURRENT
    }
}

/// The kernels of [`Isa::current`].
#[inline]
pub fn kernels() -> &'static Kernels {
    &Isa::current().kernels
}

/// Evaluates an expression of plain Rust, compiled once for each width of vectors, with the widest that is allowed.
/// Only what is inlined into it gains, so the functions it calls must be `#[inline(always)]`.
///
/// The compiler neither reorders nor fuses float operations, so every version gives the same bits.
macro_rules! vectorized {
    ($($body:tt)*) => {
        $crate::isa::run_vectorized(#[inline(always)] || { $($body)* })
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
        match Isa::current().set {
            // SAFETY: a `Isa` exists only for a set that the CPU has.
            InstructionSet::Avx512 => return unsafe { with_avx512(body) },
            // SAFETY: the CPU has the set, and both include AVX2, FMA and F16C.
            InstructionSet::Avx2 | InstructionSet::AvxVnni => return unsafe { with_avx2(body) },
            InstructionSet::Portable => {}
        }
    }
    body()
}
