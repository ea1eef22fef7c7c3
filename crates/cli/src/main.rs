//! The `memwarden` executable.

mod attach;
mod bandwidth;
mod check;
mod fit;
mod logging;
#[cfg(target_os = "linux")]
mod metrics;
mod output;
mod report;
mod run;
#[cfg(target_os = "linux")]
mod session;
#[cfg(target_os = "linux")]
mod standalone;
mod status;
#[cfg(target_os = "linux")]
mod stderr;
mod watch;
mod watching;
mod weights;

use clap::{CommandFactory, Parser, Subcommand};
use output::{complain, print};
use std::process::ExitCode;

/// A memory guardian for machine-learning jobs.
#[derive(Parser)]
#[command(
    name = "memwarden",
    version,
    after_help = "\
Examples:
  memwarden fit --gpu t4 -- python train.py   see whether a job will fit, with no GPU
  memwarden run -- python train.py            watch a job, unchanged
  memwarden attach 4182                       watch one that is already running
  memwarden watch                             follow it from another terminal
  memwarden report --html report.html         see what happened"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Rehearse a job with no GPU: will it fit, what takes the memory, and what should change
    Fit(fit::Options),
    /// Run a job, warn before it runs out of memory, and explain why
    Run(run::Options),
    /// Explain a recording, finished or not
    Report(report::Options),
    /// Watch a job that is already running, from outside
    Attach(attach::Options),
    /// Follow a recording live in the terminal
    Watch(watch::Options),
    /// Fail a CI run on a high peak, a leak or a regression
    Check(check::Options),
    /// Show each pool's true limit, where it comes from, and its use now
    Status(status::Options),
    /// Show a safetensors checkpoint's size, the smallest memory budget that loads it, and whether it fits here
    Weights(weights::Options),
    /// Measure how fast data moves between the host and an accelerator
    Bandwidth(bandwidth::Options),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(memwarden completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    // glibc would reserve 64 MiB of address space for each thread, which a job's `ulimit -v` may not allow.
    // SAFETY: no other thread exists yet. The job does not inherit the setting.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
    #[cfg(target_os = "linux")]
    if std::env::args_os().next().is_some_and(|name| name == run::signal_probe::NAME) {
        run::signal_probe::serve();
        return ExitCode::SUCCESS;
    }
    #[cfg(target_os = "linux")]
    if std::env::args_os().next().is_some_and(|name| name == memwarden_watch::client::WATCHER_NAME) {
        return standalone::main();
    }
    logging::start();
    #[cfg(target_os = "linux")]
    match std::env::args_os().next().map(std::path::PathBuf::from).as_ref().and_then(|it| it.file_name()?.to_str()) {
        Some(fit::supervise::NAME) => return fit::supervise::main(),
        Some(fit::supervise::LAUNCHER_NAME) => return fit::supervise::launcher(),
        Some(fit::nvidia_smi::NAME) => return fit::nvidia_smi::main(),
        _ => {}
    }
    let result = match parse_arguments().command {
        Command::Fit(options) => fit::run(&options),
        Command::Run(options) => Ok(run::run(&options)),
        Command::Report(options) => report::show(&options),
        Command::Attach(options) => attach::run(&options),
        Command::Watch(options) => watch::show(&options),
        Command::Check(options) => check::run(&options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "memwarden", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Status(options) => status::show(&options),
        Command::Weights(options) => weights::show(&options),
        Command::Bandwidth(options) => bandwidth::show(&options),
    };
    result.unwrap_or_else(|error| {
        complain("error", &format!("{error:#}"));
        ExitCode::from(2)
    })
}

/// An empty `MEMWARDEN_*` variable, as a job template leaves one, counts as unset.
fn parse_arguments() -> Cli {
    let is_unset = |arg: &clap::Arg| arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    let forget = |arg: clap::Arg| if is_unset(&arg) { arg.env(None) } else { arg };
    let matches = <Cli as clap::CommandFactory>::command().mut_subcommands(|it| it.mut_args(forget)).get_matches();
    <Cli as clap::FromArgMatches>::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}
