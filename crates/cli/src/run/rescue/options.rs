//! The options of `--rescue`.

use std::time::Duration;

/// A week. A longer deadline is a mistake in the units.
const MAX_TIME_S: u64 = 7 * 86_400;

#[derive(clap::Args, Clone)]
#[group(skip)]
#[command(next_help_heading = "Rescue")]
pub struct Options {
    /// Near the limit, free what can be freed; then save the job and restart it from that save
    #[arg(long, env = "MEMWARDEN_RESCUE", value_parser = clap::builder::FalseyValueParser::new())]
    pub rescue: bool,
    /// After this many restarts, save the job and exit with status 75
    #[arg(long, value_name = "N", env = "MEMWARDEN_MAX_RESTARTS", default_value_t = 20, allow_negative_numbers = true)]
    pub max_restarts: u32,
    /// Resume a save even if the training data has changed since then
    #[arg(long, env = "MEMWARDEN_ACCEPT_CHANGED_DATA", value_parser = clap::builder::FalseyValueParser::new())]
    pub accept_changed_data: bool,
    /// Ask for a save with this signal, such as USR1; the job saves, exits with 75, and resumes by itself
    #[arg(long, value_name = "SIGNAL", env = "MEMWARDEN_SAVE_SIGNAL", value_parser = parse_signal)]
    pub save_signal: Option<(&'static str, i32)>,
    /// How long a save may take after --save-signal or SIGTERM, such as 90s or 10min
    #[arg(long, value_name = "TIME", env = "MEMWARDEN_SAVE_DEADLINE", default_value = "5min", value_parser = parse_time)]
    pub save_deadline: Duration,
}

#[cfg(target_os = "linux")]
const SIGNALS: &[(&str, i32)] = &[
    ("SIGUSR1", libc::SIGUSR1),
    ("SIGUSR2", libc::SIGUSR2),
    ("SIGTERM", libc::SIGTERM),
    ("SIGINT", libc::SIGINT),
    ("SIGHUP", libc::SIGHUP),
    ("SIGQUIT", libc::SIGQUIT),
];
/// Elsewhere the job runs unwatched, so the numbers are never used.
#[cfg(not(target_os = "linux"))]
const SIGNALS: &[(&str, i32)] =
    &[("SIGUSR1", 0), ("SIGUSR2", 0), ("SIGTERM", 0), ("SIGINT", 0), ("SIGHUP", 0), ("SIGQUIT", 0)];

fn parse_signal(text: &str) -> Result<(&'static str, i32), String> {
    let word = text.trim().to_ascii_uppercase();
    let named = SIGNALS.iter().find(|(name, number)| word == *name || word == name[3..] || word == number.to_string());
    named.copied().ok_or_else(|| "it must be USR1, USR2, TERM, INT, HUP or QUIT".to_owned())
}

fn parse_time(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok());
    let sane = time.filter(|time| !time.is_zero() && time.as_secs() <= MAX_TIME_S);
    sane.ok_or_else(|| "it must be a time above zero and within a week, such as 90s or 10min".to_owned())
}
