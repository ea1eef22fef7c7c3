//! A device's OOM errors. Each is explained at once, but reported only when it is known whether the job survived it.

use super::verdicts::{Position, Verdicts};
use crate::common::pool::PoolId;
use crate::diagnosis::explain;
use crate::diagnosis::situation::{Context, Diagnosis};
use crate::record::devices::DeviceError;
use crate::record::outcome::Outcome;
use log::debug;
use std::collections::{BTreeMap, BTreeSet};

/// Errors that are caught within this many steps are taken for a search for the batch size.
const SEARCH_STEPS: u64 = 20;
/// If the job ends this soon after a fatal error, the error is explained only in the final summary.
const VERDICT_WITHIN_S: f64 = 5.0;

/// An error whose outcome is not yet known, with its explanation as things stood.
#[derive(Clone, Debug)]
struct Pending {
    error: DeviceError,
    at: f64,
    diagnoses: Vec<Diagnosis>,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceErrors {
    pending: BTreeMap<PoolId, Pending>,
    /// The number of each process's last error.
    latest: BTreeMap<u32, u64>,
    /// Pools whose causes come from an error. Causes of growth don't replace those.
    failed: BTreeSet<PoolId>,
}

impl DeviceErrors {
    pub fn has_failed(&self, pool: &PoolId) -> bool {
        self.failed.contains(pool)
    }

    pub fn observe(&mut self, t: f64, error: &DeviceError, context: Context) {
        let earlier = self.pending.get(&error.pool);
        let same = earlier.filter(|it| (it.error.pid, it.error.number) == (error.pid, error.number));
        // The agent reports an error again when the exception is freed, which may be long after the job recovered.
        let is_new = self.latest.insert(error.pid, error.number) != Some(error.number);
        // Of several ranks' errors on one device, the first that is fatal is the cause.
        if (is_new || error.fatal || same.is_some()) && earlier.is_none_or(|it| !it.error.fatal) {
            let (at, diagnoses) = (same.map_or(t, |it| it.at), explain::device_error(context, error));
            self.pending.insert(error.pool.clone(), Pending { error: error.clone(), at, diagnoses });
        }
    }

    pub fn settle(&mut self, t: f64, context: Context, verdicts: &mut Verdicts) {
        let is_settled = |_: &PoolId, pending: &mut Pending| match pending.error.fatal {
            true => t - pending.at > VERDICT_WITHIN_S,
            false => pending.is_survived(context),
        };
        for (_, pending) in self.pending.extract_if(.., is_settled).collect::<Vec<_>>() {
            self.close(pending, context, verdicts);
        }
    }

    pub fn conclude(&mut self, context: Context, verdicts: &mut Verdicts) {
        let mut all: Vec<Pending> = std::mem::take(&mut self.pending).into_values().collect();
        // Each fatal error is put first in turn, so handle the earliest one last.
        all.sort_by(|a, b| b.at.total_cmp(&a.at));
        all.into_iter().for_each(|pending| self.close(pending, context, verdicts));
    }

    fn close(&mut self, mut pending: Pending, context: Context, verdicts: &mut Verdicts) {
        let (went_on, error) = (pending.is_survived(context), &pending.error);
        let caught = !error.fatal && (went_on || context.summary.outcome == Outcome::Completed);
        if caught && (error.probing || (went_on && error.step < SEARCH_STEPS)) {
            return debug!("{}: error {} is taken for a search for the batch size", error.pool, error.number);
        }
        match pending.diagnoses.first_mut() {
            Some(first) if caught => first.cause.summary += ". The job caught the error",
            _ if caught => {}
            _ => _ = self.failed.insert(error.pool.clone()),
        }
        verdicts.replace(&error.pool, pending.diagnoses, if caught { Position::Last } else { Position::First });
    }
}

impl Pending {
    /// Whether the job has taken steps since the error. The count may have restarted, as after a search for the batch
    /// size.
    fn is_survived(&self, context: Context) -> bool {
        let pace = context.alerts.pace();
        let stepped_since = pace.span().is_some_and(|(_, last)| last > self.at);
        stepped_since && pace.latest().is_some_and(|now| now.batches || now.step.abs_diff(self.error.step) > 1)
    }
}
