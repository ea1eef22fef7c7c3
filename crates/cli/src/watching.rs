//! The options of every command that watches a job.

use memwarden_judge::size::parse_size;
use std::path::PathBuf;

#[derive(clap::Args, Clone)]
#[group(skip)]
pub struct Options {
    /// Folder for the recording [default: a new one in ~/.local/state/memwarden]
    #[arg(long, value_name = "DIR", env = "MEMWARDEN_OUT")]
    pub out: Option<PathBuf>,
    /// A host limit that the kernel doesn't show, such as 8G; memwarden never kills at it
    #[arg(long, value_name = "SIZE", env = "MEMWARDEN_LIMIT", value_parser = parse_size, allow_negative_numbers = true)]
    pub limit: Option<u64>,
    /// Warn when use reaches this share of a limit [default: 0.9]
    #[arg(long, value_name = "RATIO", env = "MEMWARDEN_THRESHOLD", value_parser = parse_ratio)]
    pub threshold: Option<f64>,
    /// Run this shell command at each alert, with the alert as JSON on its standard input
    #[arg(long, value_name = "COMMAND", env = "MEMWARDEN_ON_ALERT", hide_env_values = true)]
    pub on_alert: Option<String>,
    /// Record, but print nothing except memwarden's own failures
    #[arg(long, env = "MEMWARDEN_QUIET", value_parser = clap::builder::FalseyValueParser::new())]
    pub quiet: bool,
}

fn parse_ratio(text: &str) -> Result<f64, String> {
    let ratio = text.trim().parse().ok().filter(|&ratio: &f64| ratio > 0.0 && ratio <= 1.0);
    ratio.ok_or_else(|| "it must be above 0 and at most 1, such as 0.9".to_owned())
}
