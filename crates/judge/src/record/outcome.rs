//! How a job ended.

use crate::record::event::End;
use serde::Serialize;

const SIGKILL: i32 = 9;
/// Peers of a killed rank wait out a collective's timeout, half an hour by default, before they fail.
const MAX_AFTERMATH_S: f64 = 2000.0;
/// Prefetched batches let a few steps pass after a worker's death; more than that is a recovery.
const MAX_STEPS_AFTER: f64 = 64.0;
/// A job may abort when its child is killed. A signal that comes later than this has another reason.
const MAX_ABORT_DELAY_S: f64 = 60.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Completed,
    Failed,
    OomKilled,
    Signalled,
    /// Saved and not restarted.
    Rescued,
    Running,
    /// The recording just stops.
    #[default]
    Unknown,
}

/// Whether a job that ends this long after one of its processes died never recovered from that death.
pub fn is_aftermath(seconds: f64, steps: f64) -> bool {
    seconds < MAX_AFTERMATH_S && steps < MAX_STEPS_AFTER
}

impl Outcome {
    /// `since_kill` is the seconds and the steps since the kernel last killed one of the job's processes.
    pub fn of(end: End, since_kill: Option<(f64, f64)>) -> Self {
        let fatal = since_kill.is_some_and(|(seconds, steps)| is_aftermath(seconds, steps));
        match (end.exit_code, end.signal) {
            (Some(0), _) => Self::Completed,
            (_, None | Some(SIGKILL)) if fatal => Self::OomKilled,
            (_, Some(_)) if fatal && since_kill.is_some_and(|(seconds, _)| seconds < MAX_ABORT_DELAY_S) => {
                Self::OomKilled
            }
            (_, Some(_)) => Self::Signalled,
            (Some(_), None) => Self::Failed,
            (None, None) if end.aborted => Self::Failed,
            (None, None) => Self::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_needs_the_kernels_evidence_and_must_have_been_fatal() {
        let (killed, failed) = (End { signal: Some(9), ..End::default() }, End::exited(1));
        assert_eq!(Outcome::of(killed, None), Outcome::Signalled);
        assert_eq!(Outcome::of(killed, Some((0.0, 0.0))), Outcome::OomKilled);
        assert_eq!(Outcome::of(failed, Some((1800.0, 0.0))), Outcome::OomKilled);
        assert_eq!(Outcome::of(failed, Some((90.0, 900.0))), Outcome::Failed);
        assert_eq!(Outcome::of(End::exited(0), Some((1.0, 0.0))), Outcome::Completed);
    }
}
