//! Explaining an OOM kill, or an error that stands for a lack of host memory.

use super::host;
use super::rank::{MAIN_SHARE, ranked};
use crate::common::growth::Window;
use crate::common::pool::PoolId;
use crate::diagnosis::causes::{RULES, rule_for, spike};
use crate::diagnosis::fixes::{Phase, call_at};
use crate::diagnosis::situation::{Breakdown, Context, Crashed, Diagnosis, SuddenRise, circumstances, host_bill, need};
use crate::record::evidence::Crash;
use crate::record::finding::{Alert, AlertKind};

/// Positions in a forecast's window: where its start ends, and where a final spike would begin.
const START: f64 = 0.1;
const LAST_RISE: f64 = 0.9;
/// Growth is explained from this share of the window, because the rest holds the spike's snapshots.
const BEFORE_SPIKE: f64 = 0.97;
/// If the job reached its limit within this share of the window, the time that it then spent there is left out.
const MAX_CLIMB_SHARE: f64 = 0.6;
/// A final rise is a separate cause if it is this share of the growth before it, and this share of the limit.
const MIN_SPIKE_OF_GROWTH: f64 = 0.6;
const MIN_SPIKE_OF_LIMIT: f64 = 0.1;
/// The last step is the whole cause if it took this share of the room that the first steps had left.
const MIN_LAST_STEP_SHARE: f64 = 0.8;

/// A job has reached a steady state after this many steps.
const STEADY_STEPS: f64 = 2.0;
/// A job without steps is steady if it ran this long, and its floor stayed within this share of the limit for three
/// consecutive tenths of that time.
const MIN_STEADY_RUN_S: f64 = 1.5;
const PARTS: usize = 10;
const STEADY_PARTS: usize = 3;
const STEADY_RANGE: f64 = 0.02;
/// Above this share of the limit, level use only means that there is no room left to grow.
const AT_LIMIT: f64 = 0.97;
/// For a job that had no forecast, the early and the late floor are measured in these parts of its life.
const EARLY: (f64, f64) = (0.0, 0.3);
const LATE: (f64, f64) = (0.6, 0.95);
/// Growth that was too uneven to forecast is still the cause, if it came to this share of the room that remained after
/// it.
const MIN_GRADUAL_SHARE: f64 = 0.7;
/// A leak that is too fast to forecast is judged by the censuses in this many last seconds. Its window starts this long
/// before the first of them.
const QUICK_LEAK_S: f64 = 8.0;
const BEFORE_CENSUS_S: f64 = 3.0;

/// The causes of a death, largest first. The context's window is replaced by the time that led up to the death.
pub fn death(context: Context) -> Vec<Diagnosis> {
    let Context { summary, evidence, alerts, .. } = context;
    let killed_at = summary.last_kill.map(|(at, _)| at);
    let until = killed_at.or(evidence.crash.as_ref().map(|(at, _)| *at)).unwrap_or(summary.duration_s);
    // A kill frees memory, which withdraws the forecast. Such a forecast still counts.
    let stood = |alert: &&Alert| alert.withdrawn_at_s.is_none_or(|at| killed_at.is_some_and(|kill| at >= kill));
    let forecasts = summary.alerts.iter().filter(|it| it.kind == AlertKind::Forecast).filter(stood);
    let growing_since = forecasts.filter_map(|alert| Some(alert.at_s - alert.window_s?)).reduce(f64::min);
    let window = Window { since: growing_since.unwrap_or(alerts.start_up_end()).min(until), until };
    let context = Context { window, job_only: false, ..context };
    let mut all = ranked(match &evidence.crash {
        Some((_, crash)) if killed_at.is_none() => after_crash(context, crash, growing_since.is_some()),
        _ if growing_since.is_some() => {
            let climb = Some(before_the_limit(context)).filter(|it| it.until < window.at(MAX_CLIMB_SHARE));
            let growth = after_forecast(context.over(climb.unwrap_or(window)));
            let is_explained = growth.iter().any(|it| it.cause.kind.is_known() && it.share() >= MAIN_SHARE);
            let life = Window { since: alerts.start_up_end().min(until), until };
            let was_sudden = was_one_call(context) || last_steps_rise(context.over(life)).is_some();
            if !is_explained && was_sudden { without_forecast(context.over(life)) } else { growth }
        }
        _ => without_forecast(context),
    });
    if all.first().is_none_or(|it| !it.cause.kind.is_known())
        && let crowded @ [_] = &at_limit(context)[..]
    {
        all = crowded.to_vec();
    }
    if let Some(Diagnosis { cause, allocated_at, .. }) = all.first_mut() {
        let life = context.over(Window { since: 0.0, until });
        cause.during = circumstances::at_the_end(life, cause.pid, allocated_at.as_ref());
        let is_leak = rule_for(&cause.kind).is_some_and(|rule| rule.is_leak()) && growing_since.is_some();
        let of_request = || need::of_last_request(life).filter(|_| killed_at.is_some());
        cause.need = if is_leak { need::at_last_step(life, &PoolId::Host) } else { of_request() };
        cause.bill = host_bill(life).filter(|_| killed_at.is_some());
    }
    all
}

/// Explains what fills the host, when no growth could be explained.
pub fn at_limit(context: Context) -> Vec<Diagnosis> {
    Vec::from_iter(RULES.iter().find_map(|rule| rule.at_limit(context)))
}

fn after_crash(context: Context, crash: &Crash, was_forecast: bool) -> Vec<Diagnosis> {
    // After steady growth, the allocation that failed was only the last of many.
    let mut growth = if was_forecast { host::unranked(context) } else { Vec::new() };
    growth.retain(|it| it.cause.kind.is_known() && it.share() >= MAIN_SHARE);
    if !growth.is_empty() {
        return growth;
    }
    let crashed = Crashed { context, crash, was_forecast };
    let diagnosis = RULES.iter().find_map(|rule| rule.crash(&crashed));
    Vec::from_iter(diagnosis.map(|it| context.blame(Some(crash.pid), it.allocated_at(crash.site.clone()))))
}

/// One large allocation can be slow enough to get a forecast. The process is then too busy to take a census.
fn was_one_call(context: Context) -> bool {
    let Context { evidence, window, .. } = context;
    let Some((asked_at, (_, site))) = evidence.unanswered_since.zip(context.peak_site(window.since)) else {
        return false;
    };
    let had_census = evidence.censuses(&PoolId::Host).any(|(t, _)| *t >= window.since);
    !had_census && (window.until - asked_at < QUICK_LEAK_S || call_at(Some(&site)).is_some())
}

/// If the last step made nearly all of the job's rise in a few seconds, gives its start and the level before it. Such a
/// step can get a forecast. It can also answer a census, if it works without the GIL.
fn last_steps_rise(context: Context) -> Option<(f64, f64)> {
    let (window, pace, (history, ceiling)) = (context.window, context.alerts.pace(), context.host()?);
    let (first_at, began) = pace.span().filter(|(_, began)| window.until - began < QUICK_LEAK_S)?;
    let stepping = Window { since: first_at.max(window.since), until: began };
    if pace.steps_between(stepping.since, stepping.until) < STEADY_STEPS {
        return None;
    }
    let level = history.floor_during(stepping.at(LATE.0), stepping.until)?;
    let room = |until| ceiling - history.highest(stepping.since, until).unwrap_or(level);
    (room(stepping.until) >= MIN_LAST_STEP_SHARE * room(stepping.at(EARLY.1))).then_some((began, level))
}

/// Explains a death that was forecast. A spike may still have killed the job before the growth would have.
fn after_forecast(context: Context) -> Vec<Diagnosis> {
    let (window, growth) = (context.window, host::unranked(context));
    let last_rise = || {
        let (history, ceiling) = context.host().filter(|_| context.summary.last_kill.is_some())?;
        let reached = history.highest(window.since, window.at(LAST_RISE))?;
        let (grown, jump) = (reached - history.highest(window.since, window.at(START))?, ceiling - reached);
        let is_large = jump > MIN_SPIKE_OF_GROWTH * grown && jump > MIN_SPIKE_OF_LIMIT * ceiling;
        is_large.then_some((reached, jump / (jump + grown)))
    };
    let Some((reached, share)) = last_rise().filter(|_| growth.iter().all(|it| it.cause.kind != spike::KIND)) else {
        return growth;
    };
    let mut all = host::unranked(context.over(window.part(0.0, BEFORE_SPIKE)));
    all.iter_mut().for_each(|it| it.cause.share = it.cause.share.map(|part| part * (1.0 - share)));
    all.extend(sudden_rise(context, window.at(LAST_RISE), Some(reached)).map(|it| it.with_share(share)));
    all
}

fn without_forecast(context: Context) -> Vec<Diagnosis> {
    let Some((history, ceiling)) = context.host() else { return Vec::new() };
    let window = before_the_limit(context);
    let floor = |part: Window| history.floor_during(part.since, part.until);
    let is_level = |parts: &[Option<f64>]| {
        let minima = parts.iter().flatten().copied();
        let range = minima.clone().fold(0.0, f64::max) - minima.clone().fold(ceiling, f64::min);
        minima.count() >= 2 && range < STEADY_RANGE * ceiling
    };
    // A pause for a census looks level, but it is not a steady state.
    let ran =
        |part: &Window| context.evidence.pauses.iter().all(|(_, it)| it.until < part.since || it.since > part.until);
    let parts: Vec<_> = window.split(PARTS).map(|part| floor(part).filter(|_| ran(&part))).collect();
    let last_level = parts.windows(STEADY_PARTS).rposition(is_level);
    // A job that was attached to had started up long before.
    let working =
        context.alerts.pace().steps_between(window.since, window.until) >= STEADY_STEPS || context.summary.attached;
    let was_steady = working || (window.seconds() >= MIN_STEADY_RUN_S && last_level.is_some());
    if let Some(leak) = quick_leak(context, was_steady) {
        return leak;
    }
    // If the last step's rise began this early, the late floor would be measured inside it.
    if let Some((since, level)) = last_steps_rise(context).filter(|(since, _)| *since < window.at(LATE.0)) {
        return Vec::from_iter(sudden_rise(context, since, Some(level)));
    }
    let minima = floor(window.part(EARLY.0, EARLY.1)).zip(floor(window.part(LATE.0, LATE.1)));
    let Some((early, late)) = minima.filter(|_| was_steady) else {
        return Vec::from_iter(sudden_rise(context, 0.0, None));
    };
    // A slow allocation may have been under way for much of a short life.
    if let Some(index) = last_level.filter(|&index| !working && (index + STEADY_PARTS) as f64 <= LATE.0 * PARTS as f64)
    {
        let level = parts[index..].iter().find_map(|floor| *floor);
        return Vec::from_iter(sudden_rise(context, window.at(index as f64 / PARTS as f64), level));
    }
    if working && late - early > MIN_GRADUAL_SHARE * (ceiling - late) {
        let gradual = host::unranked(context);
        if gradual.iter().any(|it| it.share() >= MAIN_SHARE) {
            return gradual;
        }
    }
    Vec::from_iter(sudden_rise(context, window.at(LATE.0), Some(late)))
}

/// The window up to when the job reached its limit. A job may thrash there before it is killed, and that time is
/// neither a steady state nor slower growth.
fn before_the_limit(context: Context) -> Window {
    let window = context.window;
    let Some((history, ceiling)) = context.host() else { return window };
    let parts: Vec<_> = window.split(PARTS * PARTS).collect();
    let peaks = parts.iter().rev().filter_map(|part| Some((part.since, history.highest(part.since, part.until)?)));
    let is_full = |it: &(f64, f64)| it.1 >= AT_LIMIT * ceiling;
    // The last samples may be of the kill itself.
    let full = peaks.skip_while(|it| !is_full(it) && it.0 > window.at(LAST_RISE)).take_while(is_full);
    let since = full.last().map(|(since, _)| since);
    let stepped = |since: &f64| context.alerts.pace().steps_between(*since, window.until) >= STEADY_STEPS;
    Window { until: since.filter(|it| !stepped(it) && *it > window.since).unwrap_or(window.until), ..window }
}

/// Explains a holder that grew between censuses in the job's last seconds. Loading data does not count as a leak.
fn quick_leak(context: Context, was_steady: bool) -> Option<Vec<Diagnosis>> {
    let (window, (history, ceiling)) = (context.window, context.host()?);
    let last_seconds = Window { since: (window.until - QUICK_LEAK_S).max(window.since), ..window };
    let (first_at, _) = context.evidence.censuses(&PoolId::Host).find(|(t, _)| last_seconds.contains(*t))?;
    let climb = Window { since: (first_at - BEFORE_CENSUS_S).max(window.since), ..window };
    let growth = host::host_growth(context.over(climb));
    let first = growth.first().filter(|it| it.cause.holder.is_some() && it.share() >= MAIN_SHARE)?;
    // The leak's own rate must be enough to reach the limit. Otherwise a spike did it.
    let left = ceiling - history.lowest(climb.since, climb.until)?;
    let was_enough = Breakdown::of(context.over(climb))?.total * climb.seconds() >= MAIN_SHARE * left;
    let in_loading = call_at(first.allocated_at.as_ref()).is_some_and(|call| call.phase == Phase::Loading);
    let is_loading = !was_steady && (in_loading || context.alerts.awaits_steps());
    let is_once = first.cause.pid.is_some_and(|pid| context.over(climb).runs_straight_through(pid));
    (was_enough && !is_loading && !is_once).then_some(growth)
}

fn sudden_rise(context: Context, since: f64, steady_level: Option<f64>) -> Option<Diagnosis> {
    let rise = SuddenRise::of(context, since, steady_level);
    RULES.iter().find_map(|rule| rule.sudden_rise(&rise))
}
