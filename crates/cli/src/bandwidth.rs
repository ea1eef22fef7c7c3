//! `memwarden bandwidth`. Copies to a device need its framework, so for those it runs the Python package.

use crate::output::{complain, print};
use anyhow::{Context, anyhow, bail};
use memwarden_bandwidth::{DEFAULT_LARGEST, Report, largest_size};
use memwarden_judge::common::size::parse_size;
use memwarden_sensors::{Devices, measure_host_copies};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

/// This script's last line is a report, or says what is missing. It keeps the working directory off the import path.
const MEASURE: &str = "
import sys
sys.path[:] = filter(None, sys.path)
try:
    import memwarden._bandwidth as bandwidth, torch
except ImportError as error:
    print('\\nmissing', error.name or error)
else:
    bandwidth.answer(*map(int, sys.argv[1:]))
";

/// Signs of accelerators that only PyTorch can see: Intel's, Ascend's, and any under WSL.
const OTHER_DEVICES: [&str; 3] = ["/dev/dri", "/dev/davinci_manager", "/dev/dxg"];

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The device's number, as PyTorch counts [default: 0]
    #[arg(long, value_name = "N")]
    device: Option<u32>,
    /// The largest copy, if that much is free [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    largest: Option<u64>,
    /// A Python that has PyTorch and memwarden [default: the one beside memwarden, or python3]
    #[arg(long, value_name = "PATH", env = "MEMWARDEN_PYTHON")]
    python: Option<PathBuf>,
}

pub fn show(options: &Options) -> anyhow::Result<ExitCode> {
    let wanted = options.largest.unwrap_or(DEFAULT_LARGEST);
    largest_size(wanted, u64::MAX).map_err(|problem| anyhow!(problem))?;
    let devices = Devices::open();
    for problem in &devices.problems {
        complain("warning", &format!("a device may be missed: {problem}"));
    }
    let expected = !devices.visible.is_empty() || options.device.is_some();
    let possible = !cfg!(target_os = "linux") || OTHER_DEVICES.iter().any(|path| Path::new(path).exists());
    let asked = (expected || possible || options.python.is_some()).then(|| on_device(options, wanted)).transpose()?;
    let report = match asked {
        Some(Ok(report)) => report,
        Some(Err(obstacle)) if expected => bail!("cannot measure cuda:{}: {obstacle}", options.device.unwrap_or(0)),
        _ => {
            let mut report = measure_host_copies(wanted).map_err(|problem| anyhow!(problem))?;
            report.notes.extend(asked.and_then(Result::err));
            report
        }
    };
    let text = memwarden_views::bandwidth::text;
    print(&if options.json { serde_json::to_string_pretty(&report)? } else { text(&report) })
}

/// The inner error says why there is no device to measure; the outer, that measuring failed.
fn on_device(options: &Options, largest: u64) -> anyhow::Result<Result<Report, String>> {
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name("python")).filter(|path| path.exists());
    let python = options.python.clone().or(beside).unwrap_or(if cfg!(windows) { "python" } else { "python3" }.into());
    let name = python.display();
    let arguments = [options.device.unwrap_or(0).to_string(), largest.to_string()];
    let output = match Command::new(&python).args(["-c", MEASURE]).args(arguments).stderr(Stdio::inherit()).output() {
        Ok(output) => output,
        Err(error) => return Ok(Err(format!("cannot run {name}: {error}; name a Python with --python"))),
    };
    let text = String::from_utf8_lossy(&output.stdout);
    let answer = text.lines().last().unwrap_or_default();
    Ok(match answer.split_once(' ') {
        Some(("missing", module)) => {
            Err(format!("{name} lacks {module}; install it, or name another Python with --python"))
        }
        Some(("absent", version)) => Err(format!("PyTorch {version} in {name} finds no accelerator")),
        Some(("failed", reason)) => bail!("{reason}"),
        _ if !output.status.success() => bail!("{name} failed while measuring ({})", output.status),
        _ => Ok(serde_json::from_str(answer).with_context(|| format!("{name} gave no bandwidth report"))?),
    })
}
