//! Telling a signal meant for the supervisor alone from one that the job got too.
//!
//! `kill` doesn't say whether it was aimed at a process, its group or its whole cgroup. So a small probe process runs
//! beside the job and reports its signals. If the probe got a signal, the job did too, and we don't forward it.

use super::signals;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// The probe is this executable, run under this name.
pub const NAME: &str = "signal-probe";
/// A scheduler signals processes one by one, so the probe's copy may come a little after ours.
const REPORT_TIMEOUT: Duration = Duration::from_millis(60);
/// A report that no signal of ours has matched by then was for the probe alone.
const REPORT_TTL: Duration = Duration::from_secs(1);

pub struct SignalProbe {
    process: Child,
    /// Signals, and the system's uptime when each arrived.
    reports: Vec<(u8, Duration)>,
}

fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

impl SignalProbe {
    /// It takes the job's command line as its arguments, so that a `pkill -f` pattern matches both or neither.
    pub fn spawn(job: &[OsString]) -> Option<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).args(job).env_clear().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        // SAFETY: `prctl` is async-signal-safe. Having a closure also keeps our blocked signals blocked there.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?)
            });
        }
        Some(Self { process: command.spawn().ok()?, reports: Vec::new() })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn also_received(&mut self, signal: i32) -> bool {
        let asked = Instant::now();
        loop {
            self.reports.retain(|(_, at)| uptime().saturating_sub(*at) < REPORT_TTL);
            if let Some(index) = self.reports.iter().position(|(number, _)| i32::from(*number) == signal) {
                self.reports.remove(index);
                return true;
            }
            if self.next_report(REPORT_TIMEOUT.saturating_sub(asked.elapsed())).is_none() {
                return false;
            }
        }
    }

    fn next_report(&mut self, timeout: Duration) -> Option<()> {
        let pipe = self.process.stdout.as_mut()?;
        poll(&mut [PollFd::new(pipe, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref())
            .ok()
            .filter(|&ready| ready > 0)?;
        let mut report = [0; 8];
        pipe.read_exact(&mut report).ok()?;
        let report = u64::from_le_bytes(report);
        self.reports.push((report as u8, Duration::from_millis(report >> 8)));
        Some(())
    }

    /// Call it only if the probe has not been reaped.
    pub fn stop(mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The probe process's main loop.
pub fn serve() {
    signals::block_all();
    // If the parent died before `PR_SET_PDEATHSIG` was set, nobody reads the pipe, and the first write ends the probe.
    let mut pipe = std::io::stdout();
    let mut report = |signal: i32| {
        let report = (uptime().as_millis() as u64) << 8 | signal as u64;
        pipe.write_all(&report.to_le_bytes()).and_then(|()| pipe.flush()).is_ok()
    };
    super::inherited::release_descriptors(&[1]);
    let mut signal = 0;
    while report(signal) {
        signal = signals::wait().number;
    }
}
