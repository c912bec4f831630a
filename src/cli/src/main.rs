//! The `guanaco` command.

mod convert;

use std::process::ExitCode;

use clap::Parser;

/// Tools for the models that Guanaco runs
#[derive(Parser)]
#[command(name = "guanaco", version)]
enum Command {
    Convert(convert::Convert),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Convert(convert) => convert.run(),
    };
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
