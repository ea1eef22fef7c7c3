//! `memwarden run`.

#[cfg(target_os = "linux")]
mod inherited;
mod rescue;
#[cfg(target_os = "linux")]
pub mod session;
#[cfg(target_os = "linux")]
pub mod signals;
#[cfg(target_os = "linux")]
mod supervise;
#[cfg(target_os = "linux")]
mod termination_log;
#[cfg(target_os = "linux")]
pub mod witness;

use clap::builder::FalseyValueParser;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::{Command, ExitCode};

#[derive(clap::Args)]
#[command(after_help = "\
Set MEMWARDEN_DISABLE=1 to run the command as if memwarden were not there.

Examples:
  memwarden run -- python train.py
  memwarden run --out rec --metrics 9464 -- torchrun --nproc-per-node 8 train.py")]
pub struct Options {
    #[command(flatten)]
    watching: crate::watching::Options,
    /// Look for growth at once, as in a short trial run far from any limit
    #[arg(long, env = "MEMWARDEN_DIAGNOSE", value_parser = FalseyValueParser::new())]
    diagnose: bool,
    /// Put nothing into the job's Python interpreters: no steps, no variable names
    #[arg(long, env = "MEMWARDEN_NO_AGENT", value_parser = FalseyValueParser::new())]
    no_agent: bool,
    /// The job
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    rescue: rescue::Options,
}

impl Options {
    fn job(&self) -> Command {
        let mut job = Command::new(&self.command[0]);
        job.args(&self.command[1..]);
        job
    }

    /// Says why the job could not start, and gives a shell's status for that.
    fn cannot_start(&self, error: &std::io::Error) -> ExitCode {
        let program = self.command[0].to_string_lossy();
        let missing = error.kind() == ErrorKind::NotFound;
        let reason = if missing { "command not found".to_owned() } else { error.to_string() };
        crate::complain("error", &format!("cannot run {program}: {reason}"));
        ExitCode::from(if missing { 127 } else { 126 })
    }
}

pub fn run(options: &Options) -> ExitCode {
    let setting = std::env::var("MEMWARDEN_DISABLE").unwrap_or_default().to_ascii_lowercase();
    if !["", "0", "false", "no", "off"].contains(&setting.as_str()) {
        return unwatched(options);
    }
    #[cfg(target_os = "linux")]
    return supervise::run(options);
    #[cfg(not(target_os = "linux"))]
    {
        crate::complain("warning", "jobs are watched only on Linux; running this one unwatched");
        unwatched(options)
    }
}

#[cfg(unix)]
fn unwatched(options: &Options) -> ExitCode {
    let mut job = options.job();
    #[cfg(target_os = "linux")]
    inherited::pass_on(&mut job);
    options.cannot_start(&std::os::unix::process::CommandExt::exec(&mut job))
}

#[cfg(not(unix))]
fn unwatched(options: &Options) -> ExitCode {
    match options.job().status() {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(error) => options.cannot_start(&error),
    }
}
