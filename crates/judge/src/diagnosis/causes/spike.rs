//! The job had been fitting, and one step took too much.

use crate::diagnosis::fixes::call_at;
use crate::diagnosis::situation::advice::for_batch;
use crate::diagnosis::situation::circumstances::large_batch;
use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{Crashed, DeviceOom, Diagnosis, RisingPeaks, Rule, SuddenRise};
use crate::diagnosis::waste::FIX_NO_GRAD;
use crate::record::finding::CauseKind;

pub const KIND: CauseKind = CauseKind::named("spike");

const FIX: &str = "do that step in pieces (a smaller batch, chunks, a cap on length), or ask for more memory";
const FIX_DEVICE: &str = "cap the batch's size or length at that line, or do that step in pieces";
const FIX_OPTIMIZER: &str = "shard or offload the optimizer's state (FSDP, ZeRO), or use an optimizer that keeps less";

pub struct Spike;

impl Rule for Spike {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn is_leak(&self) -> bool {
        false
    }

    fn needs_line(&self) -> bool {
        true
    }

    fn rising_peaks(&self, &RisingPeaks { context, floor, bytes_per_s }: &RisingPeaks) -> Option<Diagnosis> {
        let (pid, site) = context.peak_site(context.window.since).unzip();
        let who = pid.map(|pid| format!(" in {}", context.who(pid))).unwrap_or_default();
        let (floor, rate) = (size(floor), context.rate(bytes_per_s));
        let summary = format!("use between peaks stays near {floor}, but recurring peaks{who} grow by {rate}");
        let fix = call_at(site.as_ref()).map_or(FIX, |call| call.fix);
        Some(context.blame(pid, Diagnosis::new(KIND, summary, fix).at(site)))
    }

    fn sudden_rise(&self, rise: &SuddenRise) -> Option<Diagnosis> {
        let (level, who, taken) = (size(rise.steady_level?), rise.who(), size(rise.bytes));
        let summary = format!("use had been near {level} when {who} needed over {taken} more in one go");
        Some(rise.diagnosis(KIND, summary, FIX))
    }

    fn crash(&self, crashed: &Crashed) -> Option<Diagnosis> {
        let summary = crashed.refusal().filter(|_| crashed.had_stepped() && !crashed.was_forecast)?;
        Some(crashed.diagnosis(KIND, summary, FIX))
    }

    fn device_need(&self, oom: &DeviceOom) -> Option<Diagnosis> {
        let (error, pool) = (oom.error, &oom.error.pool);
        let (summary, fix) = if error.in_optimizer && error.step == 0 {
            let summary = format!("the optimizer's state, made at its first step, doesn't fit on {pool}");
            (summary, oom.or_raise_fraction(FIX_OPTIMIZER))
        } else if !oom.was_steady() {
            return None;
        } else if error.roles.is_some_and(|roles| roles.evaluating_with_gradients) {
            (
                format!("an evaluation with gradients enabled needed more of {pool} than training did"),
                FIX_NO_GRAD.to_owned(),
            )
        } else {
            let fix = large_batch(oom.context, Some(error.pid)).and_then(for_batch);
            let fix = fix.map_or_else(|| oom.with_rehearsal(FIX_DEVICE), |it| oom.or_raise_fraction(&it));
            (format!("earlier steps fitted on {pool}, and this one needed more"), fix)
        };
        Some(Diagnosis::new(KIND, summary, fix))
    }
}
