//! Which errors of a command buffer leave the GPU usable.

/// Of `MTLCommandBufferError`.
const TIMEOUT: isize = 2;
const NOT_PERMITTED: isize = 7;
const OUT_OF_MEMORY: isize = 8;

/// Whether the system ended work that did nothing wrong. After a fault any memory may be spoiled, and after repeated
/// errors macOS ignores all of a process's work.
///
/// The interactivity watchdog has no public code, so only the description tells it.
pub fn is_interruption(code: isize, description: &str) -> bool {
    matches!(code, TIMEOUT | NOT_PERMITTED | OUT_OF_MEMORY) || description.contains("ImpactingInteractivity")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watchdog_interrupts_and_a_fault_does_not() {
        let cases = [
            (1, "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)", true),
            (8, "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", true),
            (3, "Caused GPU Address Fault Error (0000000b:kIOGPUCommandBufferCallbackErrorPageFault)", false),
            (4, "Ignored (00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)", false),
            (1, "Internal Error", false),
        ];
        for (code, description, expected) in cases {
            assert_eq!(is_interruption(code, description), expected, "{description}");
        }
    }
}
