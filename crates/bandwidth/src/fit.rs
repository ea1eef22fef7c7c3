//! From timings to a median with its spread, and from medians to a latency and a rate.

use super::Route;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub bytes: u64,
    pub runs: usize,
    pub median_s: f64,
    pub bytes_per_s: f64,
    /// The interquartile range, as a share of the median.
    pub spread: f64,
}

impl Point {
    /// Timings of zero come from a timer too coarse for the copy, and are left out.
    pub fn of(bytes: u64, mut seconds: Vec<f64>) -> Option<Self> {
        seconds.retain(|time| time.is_finite() && *time > 0.0);
        seconds.sort_by(f64::total_cmp);
        let last = seconds.len().checked_sub(1)?;
        let quantile = |share: f64| {
            let place = share * last as f64;
            let below = seconds[place as usize];
            below + place.fract() * (seconds[place.ceil() as usize] - below)
        };
        let median_s = quantile(0.5);
        let spread = (quantile(0.75) - quantile(0.25)) / median_s;
        Some(Self { bytes, runs: seconds.len(), median_s, bytes_per_s: bytes as f64 / median_s, spread })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    #[serde(flatten)]
    pub route: Route,
    pub latency_s: f64,
    pub bytes_per_s: f64,
    /// The most by which the fit misses a median, as a share of it.
    pub fit_error: f64,
    pub points: Vec<Point>,
}

impl Curve {
    /// Fits `seconds = latency + bytes / rate` by least squares on the relative error. With the absolute error, the
    /// noise at the largest size alone would set the latency.
    pub fn fit(route: Route, points: Vec<Point>) -> Option<Self> {
        // Each point asks that latency * a + seconds_per_byte * b = 1.
        let sum = |term: fn(f64, f64) -> f64| -> f64 {
            points.iter().map(|point| term(1.0 / point.median_s, point.bytes_per_s)).sum()
        };
        let (a, b) = (sum(|a, _| a), sum(|_, b| b));
        let (aa, ab, bb) = (sum(|a, _| a * a), sum(|a, b| a * b), sum(|_, b| b * b));
        let determinant = aa * bb - ab * ab;
        let (mut latency_s, mut per_byte) = ((a * bb - b * ab) / determinant, (b * aa - a * ab) / determinant);
        if !(points.len() > 1 && latency_s >= 0.0 && per_byte > 0.0 && (latency_s + per_byte).is_finite()) {
            (latency_s, per_byte) = (0.0, b / bb);
        }
        let miss = |point: &Point| ((latency_s + point.bytes as f64 * per_byte) / point.median_s - 1.0).abs();
        let fit_error = points.iter().map(miss).reduce(f64::max)?;
        Some(Self { route, latency_s, bytes_per_s: 1.0 / per_byte, fit_error, points })
    }

    pub fn seconds(&self, bytes: f64) -> f64 {
        self.latency_s + bytes / self.bytes_per_s
    }
}
