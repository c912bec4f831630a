//! Reading ahead while a kernel computes.

const LINE: usize = 64;

/// A cursor over memory that will be needed soon. A kernel advances it once per [`crate::STEP`] of its loop, which
/// spreads the requests evenly: a burst would fill the core's miss queue and stall it.
///
/// It never reads, so it may point anywhere.
#[derive(Clone, Copy)]
pub struct Prefetch {
    next: *const u8,
    bytes_per_step: usize,
}

impl Prefetch {
    pub const NOTHING: Self = Self { next: core::ptr::null(), bytes_per_step: 0 };

    pub fn new(start: *const u8, bytes_per_step: usize) -> Self {
        Self { next: start, bytes_per_step }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        let end = self.next.wrapping_add(self.bytes_per_step);
        while self.next < end {
            request(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
        self.next = end;
    }
}

#[inline(always)]
fn request(address: *const u8) {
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
