//! The `guanaco` command.

mod convert;
#[cfg(unix)]
mod doctor;
mod installation;
mod output;
#[cfg(target_os = "linux")]
mod swap;

use std::process::ExitCode;

use clap::Parser;
use output::errln;

/// Tools for the models and programs that Guanaco runs
#[derive(Parser)]
#[command(name = "guanaco", version)]
enum Command {
    #[cfg(target_os = "linux")]
    Check(swap::Check),
    Convert(convert::Convert),
    #[cfg(unix)]
    Doctor(doctor::Doctor),
    #[cfg(target_os = "linux")]
    Run(swap::Run),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Probe(swap::Probe),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Verdict(swap::Verdict),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        #[cfg(target_os = "linux")]
        Command::Check(check) => check.run(),
        Command::Convert(convert) => convert.run(),
        #[cfg(unix)]
        Command::Doctor(doctor) => doctor.run(),
        #[cfg(target_os = "linux")]
        Command::Run(run) => run.run(),
        #[cfg(target_os = "linux")]
        Command::Probe(probe) => probe.run(),
        #[cfg(target_os = "linux")]
        Command::Verdict(verdict) => verdict.run(),
    };
    outcome.inspect_err(|error| errln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
