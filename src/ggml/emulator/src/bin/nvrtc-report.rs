//! Compiles kernels' texts with NVRTC, as the backend does, and reports those that spill registers or use a stack.
//!
//! `nvrtc-report LIBNVRTC CAPABILITY FILE...`. A warning is a failure, and so is a tuned kernel with a stack.

#[allow(dead_code)]
#[path = "../../../cuda/src/nvrtc.rs"]
mod nvrtc;

use std::error::Error;
use std::{env, fs};

/// Some variants of a kernel have variables that they do not use.
const OPTIONS: [&str; 2] = ["--ptxas-options=--verbose", "--diag-suppress=177,550"];

/// The sum of the numbers that stand before some words.
fn count(log: &str, words: &str) -> usize {
    log.match_indices(words).filter_map(|(at, _)| log[..at].split_whitespace().last()?.parse::<usize>().ok()).sum()
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [library, capability, files @ ..] = &arguments[..] else {
        return Err("usage: nvrtc-report LIBNVRTC CAPABILITY FILE...".into());
    };
    let compiler = nvrtc::Nvrtc::load(library.as_ref())?;
    let target = compiler.target(capability.parse()?).ok_or("this NVRTC does not know that capability")?;
    let mut spilling = 0;
    let mut has_failed = false;
    let mut most_registers = 0;
    for file in files {
        let text = fs::read_to_string(file)?;
        let (_, log) = compiler.compile(&text, target, &OPTIONS).inspect_err(|cause| {
            eprintln!("{file}: {cause}");
        })?;
        let [registers, spills, stack] =
            [" registers", " bytes spill stores", " bytes stack frame"].map(|it| count(&log, it));
        if registers == 0 || log.contains("warning") {
            eprintln!("{file}: {log}");
            return Err("the compiler warns, or gave no figures".into());
        }
        if stack > 0 {
            println!(
                "sm_{capability}: {file} has {registers} registers, {spills} bytes of spills and {stack} of stack"
            );
        }
        has_failed |= stack > 0 && text.contains("#define IS_TUNED");
        spilling += usize::from(spills > 0);
        most_registers = most_registers.max(registers);
    }
    println!(
        "sm_{capability}: {} kernels compile, with up to {most_registers} registers, and {spilling} spill",
        files.len()
    );
    if has_failed { Err("a tuned kernel spills registers, or has a stack".into()) } else { Ok(()) }
}
