//! What a program needs on a bare machine: an entry, a console, an end, and the C functions that Rust calls.

use core::arch::{asm, global_asm};
use core::fmt::{self, Write};

const CONSOLE_PORT: u16 = 0xE9;
const SHUTDOWN_PORT: u16 = 0x8900;

pub struct Port(u16);

pub fn console() -> Port {
    Port(CONSOLE_PORT)
}

impl Write for Port {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            // SAFETY: Bochs takes text on both ports.
            unsafe { asm!("out dx, al", in("dx") self.0, in("al") byte) };
        }
        Ok(())
    }
}

fn shut_down() -> ! {
    loop {
        let _ = Port(SHUTDOWN_PORT).write_str("Shutdown");
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = ".text.start")]
extern "C" fn start() -> ! {
    crate::run();
    shut_down()
}

#[panic_handler]
fn panic(cause: &core::panic::PanicInfo) -> ! {
    let _ = writeln!(console(), "{cause}");
    shut_down()
}

global_asm!(
    ".globl memcpy, memset, memcmp, bcmp, rust_eh_personality, _Unwind_Resume",
    "memcpy: mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "memcmp: bcmp: mov rcx, rdx; xor eax, eax; repe cmpsb; seta al; sbb eax, 0; ret",
    "rust_eh_personality: _Unwind_Resume: ud2",
);
