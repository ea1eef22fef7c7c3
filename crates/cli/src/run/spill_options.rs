//! The options of `--spill`.

use memwarden_judge::common::size::parse_size;
use std::path::PathBuf;

/// The smallest file that the spill library creates.
const MIN_BYTES: u64 = 1 << 20;

#[derive(clap::Args, Clone)]
#[group(skip)]
#[command(next_help_heading = "Spill")]
pub struct Options {
    /// Keep the job running when memory is full: host memory overflows to disk, and GPU memory to the host
    #[arg(long, env = "MEMWARDEN_SPILL", value_parser = clap::builder::FalseyValueParser::new())]
    pub spill: bool,
    /// The directory to spill to [default: TMPDIR, /tmp, or another on a local disk]
    #[arg(long, value_name = "DIR", env = "MEMWARDEN_SPILL_DIR")]
    pub spill_dir: Option<PathBuf>,
    /// The most disk space to take, such as 50G [default: what is free, less room for checkpoints]
    #[arg(long, value_name = "SIZE", env = "MEMWARDEN_SPILL_MAX", value_parser = parse_max, allow_negative_numbers = true)]
    pub spill_max: Option<u64>,
}

fn parse_max(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text).map_err(|error| error.to_string())?;
    (bytes >= MIN_BYTES).then_some(bytes).ok_or_else(|| "it must be at least 1M; give a unit, as in 50G".to_owned())
}
