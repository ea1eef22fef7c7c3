//! Unreachable objects refer to each other, and the garbage collector does not run often enough to free them.

use crate::common::pool::PoolId;
use crate::common::size::format_count;
use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{Context, Diagnosis, Part, ProcessGrowth, Remainder, Rule, SuddenRise};
use crate::record::evidence::Group;
use crate::record::finding::CauseKind;

const KIND: CauseKind = CauseKind::named("reference_cycles");

/// Every process has some garbage waiting, so less than this share of the growth is not blamed.
const MIN_SHARE: f64 = 0.25;
/// Garbage that had once taken this share of the limit is blamed for a later rise that is no larger.
const MIN_SHARE_OF_LIMIT: f64 = 0.5;
/// Near the limit, a census has no room to look for garbage. An earlier census is used instead, if its garbage was this
/// share of the limit.
const MIN_EARLIER_SHARE_OF_LIMIT: f64 = 0.04;

/// Imports leave a few of a library's objects as garbage.
const MIN_NATIVE_OBJECTS: u64 = 100;

const FIX: &str = "break the cycle (a `weakref`, or `del`), or call `gc.collect()`";

pub struct ReferenceCycles;

impl Rule for ReferenceCycles {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn process_growth(&self, growth: &ProcessGrowth) -> Vec<Part> {
        let Some(latest) = &growth.later.garbage else { return Vec::new() };
        let between = growth.share_of(|census| Some(census.garbage.as_ref()?.bytes));
        // All garbage is new memory, so a single count can also be compared with the process's whole growth.
        let (most, in_all) = growth.most_garbage().unwrap_or((latest, 0.0));
        let garbage = if most.bytes > latest.bytes { most } else { latest };
        let share = between.filter(|_| !garbage.name.is_empty()).unwrap_or(0.0).max(in_all);
        let is_on = growth.later.collector_enabled;
        let collector = if is_on { "the garbage collector runs too rarely" } else { "automatic collection is off" };
        let fix = format!("{FIX} {}", growth.cleanup_schedule());
        let (class, held) = (garbage.name.clone(), size(garbage.bytes as f64));
        let words = move |who: &str, rate: &str| {
            format!("unreachable cycles of `{class}` objects in {who} hold {held} ({collector}), and gain {rate}")
        };
        Vec::from_iter((share >= MIN_SHARE).then(|| Part::new(KIND, share, fix, words)))
    }

    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        if let Some(part) = of_native_objects(rest) {
            return Some(part);
        }
        let growth = rest.confirmed().filter(|it| it.later.garbage.is_none())?;
        let ((at, garbage), (_, ceiling)) = (last_garbage(rest.context, rest.grower.pid)?, rest.context.host()?);
        let (class, held, when) = (garbage.name.clone(), size(garbage.bytes as f64), rest.context.when(at));
        let words = move |who: &str, rate: &str| {
            format!(
                "unreachable cycles of `{class}` objects in {who} held {held}{when}; the process gains {rate} that no \
                 variable holds"
            )
        };
        let part = Part::new(KIND, rest.fraction, format!("{FIX} {}", growth.cleanup_schedule()), words);
        (at < rest.context.window.since && garbage.bytes as f64 >= MIN_EARLIER_SHARE_OF_LIMIT * ceiling).then_some(part)
    }

    /// Each garbage collection withdraws the forecast, so the last rise may have had no forecast.
    fn sudden_rise(&self, rise: &SuddenRise) -> Option<Diagnosis> {
        let (at, garbage) = last_garbage(rise.context, rise.culprit()?)?;
        let (held, who, when) = (garbage.bytes as f64, rise.who(), rise.context.when(at));
        let summary = format!(
            "unreachable cycles of `{}` objects in {who} held {}{when}, and memory later rose to the limit",
            garbage.name,
            size(held)
        );
        let mut diagnosis = rise.diagnosis(KIND, summary, "");
        (diagnosis.cause.fix, diagnosis.yields_to_line) = (format!("{FIX} every few seconds"), false);
        (held >= rise.bytes.max(MIN_SHARE_OF_LIMIT * rise.ceiling)).then_some(diagnosis)
    }
}

/// Small objects that wait for the collector may each own a C library's buffers.
fn of_native_objects(rest: &Remainder) -> Option<Part> {
    let growth = rest.confirmed().filter(|_| rest.fraction >= MIN_SHARE)?;
    let garbage = growth.later.native_garbage.as_ref().filter(|it| it.count >= MIN_NATIVE_OBJECTS)?;
    let (library, objects) = (garbage.name.clone(), format_count(garbage.count));
    let fix = format!(
        "close what `{library}` opens when you are done with it, or call `gc.collect()` {}",
        growth.cleanup_schedule()
    );
    let words = move |who: &str, rate: &str| {
        format!(
            "{objects} objects of `{library}` wait in unreachable cycles, and may own memory that no variable shows: \
             {who} gains {rate}"
        )
    };
    Some(Part::new(KIND, rest.fraction, fix, words))
}

/// The last count of a process's garbage, and its time.
fn last_garbage<'a>(context: Context<'a>, pid: u32) -> Option<(f64, &'a Group)> {
    let of_process = context.evidence.censuses(&PoolId::Host).filter(|it| it.1.pid == pid);
    of_process.filter_map(|(at, census)| Some((*at, census.garbage.as_ref()?))).next_back()
}
