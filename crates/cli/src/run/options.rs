//! The arguments of `memwarden run`.

use super::{rescue, spill_options};
use crate::output::complain;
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
    pub watching: crate::watching::Options,
    /// Look for growth at once, as in a short trial run far from any limit
    #[arg(long, env = "MEMWARDEN_DIAGNOSE", value_parser = FalseyValueParser::new())]
    pub diagnose: bool,
    /// Run no code inside the job's Python processes; memwarden then can't count steps or name variables
    #[arg(long, env = "MEMWARDEN_NO_AGENT", value_parser = FalseyValueParser::new())]
    pub no_agent: bool,
    /// The job
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub rescue: rescue::Options,
    #[command(flatten)]
    pub spill: spill_options::Options,
}

impl Options {
    pub fn job(&self) -> Command {
        let mut job = Command::new(&self.command[0]);
        job.args(&self.command[1..]);
        job
    }

    /// Says why the job could not start, and gives a shell's status for that.
    pub fn cannot_start(&self, error: &std::io::Error) -> ExitCode {
        let program = self.command[0].to_string_lossy();
        let missing = error.kind() == ErrorKind::NotFound;
        let reason = if missing { "command not found".to_owned() } else { error.to_string() };
        complain("error", &format!("cannot run {program}: {reason}"));
        ExitCode::from(if missing { 127 } else { 126 })
    }
}
