//! Software prefetching while a kernel computes.

/// Bytes of a cache line.
pub const LINE: usize = 64;
/// A core reads several runs of memory side by side a quarter faster than it reads one.
pub const STREAMS: usize = 4;
/// Rates are in fractions of a line.
const WHOLE_LINE: usize = 1 << 12;

/// A cursor over [`STREAMS`] runs of memory that will be needed soon. A kernel advances it once per [`crate::STEP`] of
/// its loop, which spreads the requests evenly: a burst would fill the core's miss queue and stall it.
///
/// It never reads, so it may point anywhere.
#[derive(Clone, Copy)]
pub struct Prefetch {
    next: *const u8,
    /// From one stream to the next.
    gap: usize,
    rate: usize,
    pending: usize,
}

impl Prefetch {
    pub const NOTHING: Self = Self { next: core::ptr::null(), gap: 0, rate: 0, pending: 0 };

    /// Requests `len` bytes of each stream in `steps` steps.
    pub fn new(start: *const u8, gap: usize, len: usize, steps: usize) -> Self {
        Self { next: start, gap, rate: (len * (WHOLE_LINE / LINE)).div_ceil(steps.max(1)), pending: 0 }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        self.advance(1);
    }

    /// Takes several steps at once.
    #[inline(always)]
    pub fn advance(&mut self, steps: usize) {
        self.pending += self.rate * steps;
        while self.pending >= WHOLE_LINE {
            for stream in 0..STREAMS {
                request(self.next.wrapping_add(stream * self.gap));
            }
            self.next = self.next.wrapping_add(LINE);
            self.pending = opaque(self.pending - WHOLE_LINE);
        }
    }
}

/// A position in [`STREAMS`] runs of memory, for kernels that prefetch at a rate that is known when they are compiled.
/// Unlike [`Prefetch`] it needs no branches.
#[derive(Clone, Copy)]
pub struct Streams {
    pub next: *const u8,
    /// From one stream to the next.
    pub gap: usize,
}

impl Streams {
    #[inline(always)]
    pub fn advanced(self, bytes: usize) -> Self {
        Self { next: self.next.wrapping_add(bytes), ..self }
    }

    /// Requests one of `parts` equal parts of the next `len` bytes of each stream.
    #[inline(always)]
    pub(crate) fn request_part(self, len: usize, part: usize, parts: usize) {
        let lines = len.div_ceil(LINE);
        for line in (lines * part).div_ceil(parts)..(lines * (part + 1)).div_ceil(parts) {
            for stream in 0..STREAMS {
                request(self.next.wrapping_add(stream * self.gap + line * LINE));
            }
        }
    }
}

/// Hides a value from the compiler, which would unroll the loop that it is in.
#[inline(always)]
pub(crate) fn opaque(mut value: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        core::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

/// Prefetches a line to the L2 cache, which can have more requests to memory open than the L1 cache.
#[inline(always)]
pub(crate) fn request(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault.
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault.
    unsafe {
        core::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Prefetches a line to the L1 cache.
#[inline(always)]
pub(crate) fn request_near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault.
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault.
    unsafe {
        core::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
