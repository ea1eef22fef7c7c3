//! The figures that the page's script draws.

use crate::message::pool_name;
use memwarden_judge::PoolId;
use memwarden_judge::common::text::printable;
use memwarden_judge::job::Run;
use memwarden_judge::record::evidence::Snapshot;
use memwarden_judge::record::finding::AlertKind;
use memwarden_judge::summary::Pool;
use memwarden_judge::summary::timeline::Level;
use serde::Serialize;
use std::collections::BTreeMap;

/// The pools other than the host share this many points. The host keeps all of its points.
const OTHER_POOLS_POINTS: usize = 32_000;
const TRAINING: &str = "train";
const MAX_POOLS: usize = 34;
const MAX_GROUPS: usize = 5;
const MAX_FORECASTS: usize = 50;
/// A pool that stayed below this, and below 1% of its limit, was in effect unused.
const MIN_CHARTED_BYTES: u64 = 16 << 20;
/// A snapshot still describes a pool whose use has dipped by a twentieth.
const SNAPSHOT_TOLERANCE_DIVISOR: u64 = 20;

/// Picks one figure from a point.
type Bytes<'a, P> = dyn Fn(&P) -> u64 + 'a;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Shape {
    /// Stacked on the bands before it.
    Band,
    Line,
    Dots,
}

#[derive(Serialize)]
struct Series {
    name: String,
    shape: Shape,
    /// An index into the chart's `times`.
    times: usize,
    values: Vec<u64>,
}

#[derive(Serialize)]
pub struct Chart {
    pub title: String,
    /// Every value counts this many bytes, rounded up: five figures keep the page small.
    unit: u64,
    times: Vec<Vec<f64>>,
    /// Drawn in every view.
    series: Vec<Series>,
    /// Named sets of series, of which one is drawn.
    views: Vec<(&'static str, Vec<Series>)>,
    limits: Vec<(f64, u64)>,
    /// From where each forecast was made to where it met the limit.
    forecasts: Vec<[(f64, u64); 2]>,
}

impl Chart {
    fn new(title: String, run: &Run, pool: &Pool) -> Self {
        let unit = (pool.peak_bytes >> 16).max(1).next_power_of_two();
        let limits = run.timeline.pools.get(&pool.name).map_or(&[][..], |history| history.limits.points());
        let limits = limits.iter().map(|&(t, bytes)| (t, bytes.div_ceil(unit))).collect();
        let (times, series, views, forecasts) = Default::default();
        Self { title: printable(&title), unit, times, series, views, limits, forecasts }
    }

    /// Adds the points' times, and returns a function that makes a series over those times.
    fn over<'a, P>(&mut self, points: &'a [(f64, P)]) -> impl Fn(&str, Shape, &Bytes<P>) -> Series + use<'a, P> {
        self.times.push(points.iter().map(|point| rounded(point.0)).collect());
        let (times, unit) = (self.times.len() - 1, self.unit);
        move |name, shape, value| {
            let values = points.iter().map(|point| value(&point.1).div_ceil(unit)).collect();
            Series { name: printable(name), shape, times, values }
        }
    }
}

pub fn rounded(t: f64) -> f64 {
    if t > 1e4 { (t * 10.0).round() / 10.0 } else { t }
}

/// One for each pool that was used, the pool in trouble first.
pub fn charts(run: &Run) -> Vec<Chart> {
    let worth_drawing =
        |pool: &&Pool| pool.name == PoolId::Host || pool.peak_bytes > (pool.limit_bytes / 100).min(MIN_CHARTED_BYTES);
    let mut pools: Vec<_> = run.summary.pools.iter().filter(worth_drawing).take(MAX_POOLS).collect();
    pools.sort_by_key(|pool| run.summary.causes.first().is_none_or(|cause| cause.pool != pool.name));
    let max_points = OTHER_POOLS_POINTS / pools.len().saturating_sub(1).max(1);
    pools.iter().flat_map(|pool| [pool_chart(run, pool, max_points), step_chart(run, pool)]).flatten().collect()
}

/// Adds a pool's per-step peaks, a series for each phase.
fn add_phases(chart: &mut Chart, run: &Run, pool: &Pool, wanted: fn(&str) -> bool) {
    for ((_, phase), track) in run.timeline.step_peaks.iter().filter(|(key, _)| key.0 == pool.name && wanted(&key.1)) {
        let series = chart.over(track.points())(&format!("peak in {phase}"), Shape::Dots, &|bytes| *bytes);
        // Training has the most points, and so the smallest symbol, which is the first.
        chart.series.insert(if phase == TRAINING { 0 } else { chart.series.len() }, series);
    }
}

fn step_chart(run: &Run, pool: &Pool) -> Option<Chart> {
    let mut chart = Chart::new(format!("Per-step peaks of {}", pool_name(&pool.name)), run, pool);
    add_phases(&mut chart, run, pool, |_| true);
    Some(chart).filter(|chart| !chart.series.is_empty())
}

fn pool_chart(run: &Run, pool: &Pool, max_points: usize) -> Option<Chart> {
    let levels = &run.timeline.pools.get(&pool.name)?.levels;
    let levels = if pool.name == PoolId::Host { levels } else { &levels.thinned(max_points) };
    let mut chart = Chart::new(pool_name(&pool.name), run, pool);
    let series = chart.over(levels.points());
    chart.series.push(series("peak", Shape::Line, &|level| level.peak));
    add_phases(&mut chart, run, pool, |phase| phase != TRAINING);
    if pool.name == PoolId::Host {
        let by_process = by_process(&mut chart, run);
        let private = |level: &Level| {
            level.peak.saturating_sub(level.shared).saturating_sub(level.swap).saturating_sub(level.spilled)
        };
        let by_page = vec![
            series("private and kernel", Shape::Band, &private),
            series("shared memory", Shape::Band, &|level| level.shared.min(level.peak)),
            series("in swap", Shape::Band, &|level| level.swap),
            series("spilled", Shape::Band, &|level| level.spilled),
            series("file cache (reclaimable)", Shape::Band, &|level| level.cache),
        ];
        chart.views = vec![("Process", visible(by_process)), ("Kind of page", visible(by_page))];
        chart.views.retain(|view| !view.1.is_empty());
    }
    chart.views.push(("Floor", vec![series("floor", Shape::Band, &|level| level.floor)]));
    let forecasts = run.summary.alerts.iter().filter(|it| it.kind == AlertKind::Forecast && it.pool == pool.name);
    let line = |alert: &memwarden_judge::record::finding::Alert| {
        let ceiling = alert.limit_bytes.saturating_add(pool.swap_bytes).saturating_add(alert.spill_bytes.unwrap_or(0));
        Some([(alert.at_s, alert.used_bytes / chart.unit), (alert.at_s + alert.eta_s?, ceiling / chart.unit)])
    };
    chart.forecasts = forecasts.rev().take(MAX_FORECASTS).filter_map(line).collect();
    Some(chart).filter(|_| !levels.points().is_empty())
}

/// Drops bands that would be under a pixel high.
fn visible(mut bands: Vec<Series>) -> Vec<Series> {
    let highest = |band: &Series| band.values.iter().copied().max().unwrap_or(0);
    let tallest = bands.iter().map(highest).max().unwrap_or(0);
    bands.retain(|band| highest(band) > tallest / 150);
    bands
}

fn by_process(chart: &mut Chart, Run { summary, timeline }: &Run) -> Vec<Series> {
    // Workers are replaced at each epoch, so processes are grouped by name, rank and role.
    let group = |pid: &u32| {
        let info = summary.processes.get(pid)?;
        Some((&*info.name, info.rank, info.worker))
    };
    let totals = |snapshot: &Snapshot| {
        let mut totals = BTreeMap::new();
        for (key, bytes) in snapshot.processes.iter().filter_map(|process| Some((group(&process.0)?, process.1))) {
            totals.entry(key).and_modify(|total: &mut u64| *total = total.saturating_add(bytes)).or_insert(bytes);
        }
        totals
    };
    let mut points: Vec<_> = timeline
        .snapshots
        .points()
        .iter()
        .filter(|(_, it)| it.count > 0)
        .map(|(t, it)| (*t, (it, totals(it))))
        .collect();
    // The last snapshot holds for as long as the pool stayed that full.
    if let Some(((t, last), host)) = points.last().zip(timeline.pools.get(&PoolId::Host)) {
        let later = host.levels.points().iter().filter(|(at, _)| at > t);
        let held =
            later.take_while(|(_, level)| level.peak >= last.0.used - last.0.used / SNAPSHOT_TOLERANCE_DIVISOR).last();
        points.extend(held.map(|(at, _)| (*at, last.clone())));
    }
    let mut peaks = BTreeMap::new();
    for (key, &bytes) in points.iter().flat_map(|point| &point.1.1) {
        peaks.entry(*key).and_modify(|peak: &mut u64| *peak = bytes.max(*peak)).or_insert(bytes);
    }
    let mut largest: Vec<_> = peaks.keys().copied().collect();
    largest.sort_by_key(|key| std::cmp::Reverse(peaks[key]));
    largest.truncate(MAX_GROUPS);

    let series = chart.over(&points);
    let named = largest.iter().map(|key @ (name, rank, worker)| {
        let rank = rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        let name = format!("{}{name}{rank}", if *worker { "workers of " } else { "" });
        series(&name, Shape::Band, &|(_, totals)| totals.get(key).copied().unwrap_or(0))
    });
    let rest = [
        series("the job's other processes", Shape::Band, &|(snapshot, totals)| {
            largest.iter().filter_map(|key| totals.get(key)).fold(snapshot.own, |rest, &own| rest.saturating_sub(own))
        }),
        series("shared memory", Shape::Band, &|(snapshot, _)| snapshot.shared),
        series("kernel, pages copied after a fork, other programs", Shape::Band, &|(snapshot, _)| {
            snapshot.used.saturating_sub(snapshot.own).saturating_sub(snapshot.shared)
        }),
    ];
    named.chain(rest).collect()
}
