//! `memwarden report`.

use anyhow::Context;
use memwarden_judge::common::text::printable;
use memwarden_judge::job::Job;
use memwarden_views::{page, text};
use memwarden_watch::recording::{self, Recordings};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  memwarden report                       the latest recording
  memwarden report rec --html rec.html   a page that opens offline
  memwarden report node0 node1 --json    two nodes as one job")]
pub struct Options {
    /// Recordings, merged as one job's nodes [default: the latest one made without --out]
    #[arg(value_name = "DIR", env = "MEMWARDEN_OUT")]
    directories: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write one self-contained page; - is standard output
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    html: Option<PathBuf>,
}

pub fn show(options: &Options) -> anyhow::Result<ExitCode> {
    let recordings = Recordings::read(&or_latest(&options.directories)?)?;
    let job = recordings.job()?;
    match &options.html {
        Some(path) if path == Path::new("-") => crate::print(&page::page(&job)),
        Some(path) => {
            write_page(path, &job)?;
            crate::print(&format!("wrote {}", printable(&path.display().to_string())))
        }
        None if options.json => crate::print(&serde_json::to_string_pretty(&job)?),
        None => crate::print(&text::report(&job)),
    }
}

pub fn or_latest(directories: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    Ok(if directories.is_empty() { vec![recording::latest()?] } else { directories.to_vec() })
}

pub fn write_page(path: &Path, job: &Job) -> anyhow::Result<()> {
    let write = || {
        // Never overwrite a recording, which `report --html rec/*` would do by mistake.
        anyhow::ensure!(!path.is_file() || recording::Reader::open(path).is_err(), "it is a recording");
        Ok(std::fs::write(path, page::page(job))?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
