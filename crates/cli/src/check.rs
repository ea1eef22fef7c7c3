//! `memwarden check`.

use memwarden_judge::common::size::parse_size;
use memwarden_judge::common::text::printable;
use memwarden_judge::job::check::{self, Finding};
use memwarden_views::job::headline;
use memwarden_watch::recording::Recordings;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
A job that did not complete, or lost a process to an OOM kill, always fails.
Exit status: 0 if every check passes, 1 if any fails, 2 on bad usage or an unreadable recording.

Examples:
  memwarden run --diagnose --out rec -- python train.py --max-steps 200
  memwarden check rec --max-peak 6G --no-leak
  memwarden check rec --baseline rec-main")]
pub struct Options {
    /// The recording; several recordings are merged as the nodes of one job
    #[arg(value_name = "DIR", required = true)]
    directories: Vec<PathBuf>,
    /// Fail if the job's host memory peaked above this on any node
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_negative_numbers = true)]
    max_peak: Option<u64>,
    /// Fail if memory was still growing steadily at the end
    #[arg(long)]
    no_leak: bool,
    /// Fail if a peak is above this recording's by more than the tolerance
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
    /// The share by which a peak may exceed the baseline's; 32 MiB more is always allowed [default: 0.1]
    #[arg(long, value_name = "RATIO", requires = "baseline", value_parser = crate::watching::parse_ratio)]
    tolerance: Option<f64>,
}

pub fn run(options: &Options) -> anyhow::Result<ExitCode> {
    let recordings = Recordings::read(&options.directories)?;
    let job = recordings.job()?;
    let mut findings = vec![("outcome", Finding { holds: check::ran_to_its_end(&job), evidence: headline(&job) })];
    findings.extend(check::oom_kill(&job).map(|finding| ("oom-kill", finding)));
    findings.extend(check::spill(&job).map(|finding| ("spill", finding)));
    findings.extend(options.max_peak.map(|most| ("max-peak", check::max_peak(&job, most))));
    findings.extend(options.no_leak.then(|| ("no-leak", check::no_leak(&job))));
    if let Some(directory) = &options.baseline {
        let recordings = Recordings::read(std::slice::from_ref(directory))?;
        let baseline = recordings.job()?;
        anyhow::ensure!(
            check::ran_to_its_end(&baseline),
            "{} can't be used as a baseline: {}",
            directory.display(),
            headline(&baseline)
        );
        let compared = check::against_baseline(&job, &baseline, options.tolerance.unwrap_or(check::DEFAULT_TOLERANCE));
        findings.extend(compared.into_iter().map(|finding| ("baseline", finding)));
    }
    let line = |(name, finding): &(&str, Finding)| {
        format!("{} {name}: {}\n", if finding.holds { "pass" } else { "FAIL" }, printable(&finding.evidence))
    };
    crate::print(&findings.iter().map(line).collect::<String>())?;
    Ok(ExitCode::from(u8::from(findings.iter().any(|(_, finding)| !finding.holds))))
}
