//! An OOM kill that the command outlives, as in a pipeline or a pool of workers.

use crate::diagnosis::situation::Context;

/// A kill that ends the command is left to the final summary. This is long enough for a shell to exit after one.
const SURVIVED_AFTER_S: f64 = 0.5;

#[derive(Clone, Debug, Default)]
pub struct SurvivedKills {
    /// The time of the latest kill that has been reported.
    told: Option<f64>,
}

impl SurvivedKills {
    /// What to tell the user of a kill that the command has outlived, once for each kill.
    pub fn take_new(&mut self, t: f64, context: Context) -> Option<String> {
        let (at, pid) = context.summary.last_kill.filter(|(at, _)| self.told != Some(*at))?;
        (context.summary.end.is_some() || t - at >= SURVIVED_AFTER_S).then(|| {
            self.told = Some(at);
            let victim = pid.map_or("one of the job's processes".to_owned(), |pid| context.who(pid));
            format!("OOM kill: the kernel killed {victim} for lack of memory")
        })
    }

    /// Whether a process was killed since this time, which would explain why growth stopped.
    pub fn any_since(since: f64, context: Context) -> bool {
        context.summary.last_kill.is_some_and(|(at, _)| at >= since)
    }
}
