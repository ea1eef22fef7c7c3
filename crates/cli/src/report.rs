//! `memwarden report`.

use memwarden_judge::Summary;
use memwarden_watch::recording;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// The recording [default: the latest one made without --out]
    #[arg(value_name = "DIR", env = "MEMWARDEN_OUT")]
    folder: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn show(options: &Options) -> anyhow::Result<ExitCode> {
    let summary = load(&options.folder.clone().map_or_else(recording::latest, Ok)?)?;
    crate::print(&if options.json {
        serde_json::to_string_pretty(&summary)?
    } else {
        memwarden_views::text::report(&summary)
    })
}

fn load(folder: &std::path::Path) -> anyhow::Result<Summary> {
    let files = recording::files_in(folder)?;
    let mut summary = recording::summarise(&files[files.len() - 1], |_, _| {})?;
    if files.len() > 1 {
        summary.note(&format!("this is the latest of {} runs in the folder; name a file to see another", files.len()));
    }
    Ok(summary)
}
