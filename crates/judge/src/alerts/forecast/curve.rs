//! Least-squares lines and parabolas through a handful of points.

use super::history::Point;

/// `level + slope·x + bend·x²`, where `x` is the time since `origin`.
#[derive(Clone, Copy, Debug)]
pub struct Curve {
    origin: f64,
    level: f64,
    slope: f64,
    bend: f64,
}

impl Curve {
    pub fn line(points: &[Point]) -> Option<Self> {
        let origin = mean(points, |point| point.t);
        let level = mean(points, |point| point.bytes);
        let variance = mean(points, |point| (point.t - origin).powi(2));
        let slope = mean(points, |point| (point.t - origin) * (point.bytes - level)) / variance;
        slope.is_finite().then_some(Self { origin, level, slope, bend: 0.0 })
    }

    /// Adds to the line the part of `x²` that no line can follow.
    pub fn parabola(points: &[Point]) -> Option<Self> {
        let line = Self::line(points)?;
        let x = |point: &Point| point.t - line.origin;
        let second = mean(points, |point| x(point).powi(2));
        let skew = mean(points, |point| x(point).powi(3)) / second;
        let basis = |point: &Point| x(point).powi(2) - skew * x(point) - second;
        let bend = mean(points, |point| basis(point) * point.bytes) / mean(points, |point| basis(point).powi(2));
        let (level, slope) = (line.level - bend * second, line.slope - bend * skew);
        bend.is_finite().then_some(Self { level, slope, bend, ..line })
    }

    pub fn at(&self, t: f64) -> f64 {
        let x = t - self.origin;
        self.level + x * (self.slope + x * self.bend)
    }

    pub fn slope_at(&self, t: f64) -> f64 {
        self.slope + 2.0 * self.bend * (t - self.origin)
    }

    pub fn typical_miss(&self, points: &[Point]) -> f64 {
        mean(points, |point| (point.bytes - self.at(point.t)).powi(2)).sqrt()
    }

    /// How much more it would ever gain after `now`, if the slowing seen since `from` went on in proportion.
    pub fn still_to_gain(&self, from: f64, now: f64) -> f64 {
        let middle = (from + now) / 2.0;
        let (earlier, later) = (self.at(middle) - self.at(from), self.at(now) - self.at(middle));
        if later >= earlier { f64::INFINITY } else { later.max(0.0).powi(2) / (earlier - later) }
    }

    /// Seconds from `now` until the curve has gained `bytes`. Slowing growth is taken to decay exponentially, and
    /// accelerating growth to follow the parabola.
    pub fn time_to_gain(&self, bytes: f64, from: f64, now: f64) -> Option<f64> {
        let slope = Some(self.slope_at(now)).filter(|&slope| slope > 0.0)?;
        if self.bend >= 0.0 {
            return Some(2.0 * bytes / (slope + (slope * slope + 4.0 * self.bend * bytes).sqrt()));
        }
        let total = self.still_to_gain(from, now);
        let seconds = if total.is_finite() { -total / slope * (-bytes / total).ln_1p() } else { bytes / slope };
        seconds.is_finite().then_some(seconds)
    }
}

fn mean(points: &[Point], value: impl Fn(&Point) -> f64) -> f64 {
    points.iter().map(value).sum::<f64>() / points.len() as f64
}
