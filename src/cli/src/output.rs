//! Printing that does not panic, as `println!` does when the reader has gone.

use std::fmt::Arguments;
use std::io::{self, ErrorKind, Write};
use std::process;

/// What a shell reports for a process that SIGPIPE has ended.
const BROKEN_PIPE_STATUS: i32 = 141;

/// Prints a line to stdout, or ends the process if it cannot.
macro_rules! outln {
    ($($arguments:tt)*) => { $crate::output::to_stdout(format_args!($($arguments)*)) };
}

/// Prints a line to stderr, if that is open.
macro_rules! errln {
    ($($arguments:tt)*) => { $crate::output::to_stderr(format_args!($($arguments)*)) };
}

/// Prints to stderr what the user should know about a result.
macro_rules! note {
    ($($arguments:tt)*) => { $crate::output::to_stderr(format_args!("note: {}", format_args!($($arguments)*))) };
}

pub(crate) use {errln, note, outln};

pub fn to_stdout(line: Arguments) {
    match writeln!(io::stdout(), "{line}") {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::BrokenPipe => process::exit(BROKEN_PIPE_STATUS),
        Err(error) => {
            errln!("error: cannot write to stdout: {error}");
            process::exit(1)
        }
    }
}

pub fn to_stderr(line: Arguments) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{line}");
}
