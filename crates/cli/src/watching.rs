//! The options of every command that watches a job.

use memwarden_judge::common::size::parse_size;
use std::path::PathBuf;

#[derive(clap::Args, Clone, Default)]
#[group(skip)]
pub struct Options {
    /// Directory for the recording [default: a new one in ~/.local/state/memwarden]
    #[arg(long, value_name = "DIR", env = "MEMWARDEN_OUT")]
    pub out: Option<PathBuf>,
    /// A host memory limit that the kernel doesn't show, such as 8G; memwarden warns about it, but never kills the job
    #[arg(long, value_name = "SIZE", env = "MEMWARDEN_LIMIT", value_parser = parse_size, allow_negative_numbers = true)]
    pub limit: Option<u64>,
    /// Warn when use reaches this share of a limit [default: 0.9]
    #[arg(long, value_name = "RATIO", env = "MEMWARDEN_THRESHOLD", value_parser = parse_ratio)]
    pub threshold: Option<f64>,
    /// Run this shell command at each alert, with the alert as JSON on its standard input
    #[arg(long, value_name = "COMMAND", env = "MEMWARDEN_ON_ALERT", hide_env_values = true)]
    pub on_alert: Option<String>,
    /// Serve Prometheus metrics at PORT on loopback, or at HOST:PORT
    #[arg(long, value_name = "ADDR", env = "MEMWARDEN_METRICS", value_parser = parse_address)]
    pub metrics: Option<String>,
    /// Record, but print nothing except memwarden's own failures
    #[arg(long, env = "MEMWARDEN_QUIET", value_parser = clap::builder::FalseyValueParser::new())]
    pub quiet: bool,
}

/// A bare port is on loopback. A host's name is looked up later, where that can't delay the job.
fn parse_address(text: &str) -> Result<String, String> {
    let (host, port) = text.trim().rsplit_once(':').unwrap_or(("", text.trim()));
    let port = port.parse::<u16>().ok().filter(|_| !host.contains('/'));
    let port = port.ok_or("it must be PORT or HOST:PORT, such as 9464 or 0.0.0.0:9464")?;
    Ok(format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host }))
}

pub fn parse_ratio(text: &str) -> Result<f64, String> {
    let ratio = text.trim().parse().ok().filter(|&ratio: &f64| ratio > 0.0 && ratio <= 1.0);
    ratio.ok_or_else(|| "it must be above 0 and at most 1, such as 0.9".to_owned())
}
