//! The `memwarden` executable.

use clap::Parser;

/// A memory guardian for machine-learning jobs.
#[derive(Parser)]
#[command(name = "memwarden", version)]
struct Cli {}

fn main() {
    Cli::parse();
}
