//! Where a growing pool stands: how fast it grows, and how high its tallest peak would reach if it came now.

use crate::alerts::Alerts;
use crate::alerts::forecast::{History, Stretch};
use crate::common::growth::{Levels, Window};
use crate::common::pool::PoolId;

/// Growth that has no forecast must reach this share of the limit, over a few steps or seconds.
const MIN_GAIN: f64 = 0.02;
const MIN_STEPS: f64 = 4.0;
const MIN_WINDOW_S: f64 = 0.5;
const MIN_WINDOW_WITHOUT_STEPS_S: f64 = 2.5;
/// Each window is this much shorter than the last, so that two halve it.
const WINDOW_RATIO: f64 = 0.7;
/// Three levels are the fewest that tell a climb from a jump: the smaller rise must be this share of the larger.
const PARTS: usize = 3;
const MIN_EVENNESS: f64 = 0.4;
/// A brief rise, such as at the start of an epoch, counts as growth only above this share of the limit.
const BRIEF_RISE_MATTERS: f64 = 0.78;
/// After relief, a floor that gains this share of the limit is growing as it did before.
const MIN_REGROWTH: f64 = 0.005;
/// The floor is the lowest use in this many steps, and in at least one sample.
const FLOOR_STEPS: f64 = 1.5;
const MIN_FLOOR_S: f64 = 0.2;
/// A longer cycle, such as an epoch, is looked for in this last share of the growth.
const TROUGH_SHARE: f64 = 0.25;
/// Lets a window's last part include the newest sample despite rounding.
const EPSILON_S: f64 = 1e-6;

#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub bytes_per_s: f64,
    /// Use between steps, now.
    pub floor: f64,
    /// The same at the bottom of a longer cycle, such as an epoch's.
    pub trough: f64,
    pub peak: f64,
    pub step_s: f64,
    pub finish_s: Option<f64>,
}

impl Projection {
    /// `None` for a pool that is not growing. Nothing before `since` counts; `earlier_rate` is how it grew then.
    pub fn of(alerts: &Alerts, pool: &PoolId, ceiling: f64, since: f64, earlier_rate: Option<f64>) -> Option<Self> {
        let history = alerts.history(pool)?;
        let now = history.last()?.end;
        let window = Window { since, until: now };
        let trend = alerts.trend(pool).filter(|trend| trend.at > since);
        let forecast = trend.map(|trend| (trend.bytes_per_s, trend.since.max(since)));
        let grows_again = |_: &f64| {
            let minima = Levels::over(window, 2, |half| history.lowest(half.since, half.until + EPSILON_S));
            minima.is_some_and(|minima| minima.gain() > MIN_REGROWTH * ceiling)
        };
        let (bytes_per_s, grown_since) = forecast
            .or_else(|| recent_rise(alerts, history, ceiling, window))
            .or_else(|| Some((earlier_rate.filter(grows_again)?, since)))?;

        let step_s = alerts.pace().rate(grown_since, now).map_or(0.0, f64::recip);
        let floor = history.lowest((now - (FLOOR_STEPS * step_s).max(MIN_FLOOR_S)).max(since), now)?;
        let (mut peak, mut lowest_since) = (floor, floor);
        // A forecast stands for a while after its rise has been released, and says nothing of the next rise.
        let grown_until = trend.map_or(now, |trend| trend.at);
        let stretches = history.between(since, now);
        let steady_levels = steady_levels(stretches, bytes_per_s);
        // Thinning may have merged a peak from before `since` into the first stretch.
        for (stretch, steady) in stretches.iter().zip(steady_levels).rev().take_while(|it| it.0.peak.t > since) {
            lowest_since = lowest_since.min(stretch.floor.bytes);
            let grown =
                (bytes_per_s * (grown_until - stretch.peak.t.max(grown_since))).clamp(0.0, floor - lowest_since);
            // Only what a peak had above the steady growth can come again on top of the floor. So the top of an
            // earlier epoch's slow rise is no spike.
            peak = peak.max(stretch.peak.bytes + grown.min((floor - steady).max(0.0)));
        }
        let cycle_s = TROUGH_SHARE * (now - grown_since);
        let trough = history.lowest(now - cycle_s, now).map_or(floor, |low| floor.min(low + bytes_per_s * cycle_s));
        let finish_s = alerts.pace().time_to_finish(grown_since, now);
        Some(Self { bytes_per_s, floor, trough, peak, step_s, finish_s })
    }
}

/// At each stretch's peak, the level that growth at this rate alone would have reached from the minima before it.
fn steady_levels(stretches: &[Stretch], bytes_per_s: f64) -> Vec<f64> {
    let mut intercept = f64::INFINITY;
    let level = |Stretch { floor, peak, .. }: &Stretch| {
        let before = intercept;
        intercept = before.min(floor.bytes - bytes_per_s * floor.t);
        // A floor that came after the peak, in a merged stretch, is not what it rose from.
        let rose_from = if floor.t <= peak.t { intercept } else { before };
        (rose_from + bytes_per_s * peak.t).min(peak.bytes)
    };
    stretches.iter().map(level).collect()
}

/// The rate and the start of a steady climb to new heights. It catches what is too quick or too ragged to forecast.
fn recent_rise(alerts: &Alerts, history: &History, ceiling: f64, whole: Window) -> Option<(f64, f64)> {
    let spans = std::iter::successors(Some(whole.seconds()), |span| Some(span * WINDOW_RATIO));
    spans.take_while(|&span| span >= MIN_WINDOW_S).find_map(|span| {
        let window = Window { since: whole.until - span, ..whole };
        let tops = Levels::over(window, PARTS, |part| history.highest(part.since, part.until + EPSILON_S))?;
        let has_steps = alerts.pace().steps_between(window.since, window.until) >= MIN_STEPS;
        let is_long = span >= MIN_WINDOW_WITHOUT_STEPS_S;
        let is_proven = match alerts.pace().latest() {
            Some(_) => has_steps && (is_long || tops.last() >= BRIEF_RISE_MATTERS * ceiling),
            None => is_long,
        };
        let is_steady = tops.smallest_rise() > MIN_EVENNESS * tops.largest_rise() && tops.gain() >= MIN_GAIN * ceiling;
        let is_new = history.highest(whole.since, window.since).is_none_or(|before| tops.all()[1] > before);
        (is_proven && is_steady && is_new).then(|| (tops.rate(window), window.since))
    })
}
