//! How far the job has come, and how fast.

use crate::event::Progress;

const MOST_MARKS: usize = 512;

#[derive(Clone, Debug, Default)]
pub struct Pace {
    /// Times and steps, thinned evenly.
    marks: Vec<(f64, u64)>,
    latest: Option<(f64, Progress)>,
}

impl Pace {
    /// Says whether this is the first step of a new count.
    pub fn observe(&mut self, t: f64, progress: Progress) -> bool {
        let fresh = self.latest.is_none_or(|(_, last)| progress.step < last.step || progress.batches != last.batches);
        if fresh {
            self.marks.clear();
        } else if let Some((at, last)) = self.latest.as_mut().filter(|(_, last)| last.step == progress.step) {
            (*at, *last) = (at.min(t), progress);
            return false;
        }
        let span = self.marks.first().map_or(0.0, |first| t - first.0);
        if self.marks.last().is_none_or(|last| t - last.0 >= span / MOST_MARKS as f64) {
            self.marks.push((t, progress.step));
        }
        if self.marks.len() > MOST_MARKS {
            self.marks = self.marks.iter().step_by(2).copied().collect();
        }
        self.latest = Some((t, progress));
        fresh
    }

    pub fn latest(&self) -> Option<Progress> {
        self.latest.map(|(_, progress)| progress)
    }

    /// When the first and the latest step were seen.
    pub fn span(&self) -> Option<(f64, f64)> {
        Some((self.marks.first()?.0, self.latest?.0))
    }

    /// The step at time `t`, interpolated.
    pub fn step_at(&self, t: f64) -> Option<f64> {
        let newest = self.latest.map(|(at, progress)| (at, progress.step))?;
        let index = self.marks.partition_point(|mark| mark.0 <= t);
        let after = self.marks.get(index).copied().unwrap_or(newest);
        let before = index.checked_sub(1).map_or(after, |index| self.marks[index]);
        let share = if after.0 > before.0 { ((t - before.0) / (after.0 - before.0)).clamp(0.0, 1.0) } else { 1.0 };
        Some(before.1 as f64 + share * (after.1 as f64 - before.1 as f64))
    }

    pub fn steps_between(&self, from: f64, to: f64) -> f64 {
        self.step_at(to).zip(self.step_at(from)).map_or(0.0, |(to, from)| to - from)
    }

    /// Steps a second, if the job was stepping through most of that time. Otherwise what happened then is not
    /// about steps, and must not be told in steps.
    pub fn rate(&self, from: f64, to: f64) -> Option<f64> {
        let (first, last) = self.span()?;
        let (start, end) = (from.max(first), to.min(last));
        let steps = self.steps_between(start, end);
        (steps >= 2.0 && end - start >= 0.5 * (to - from)).then(|| steps / (end - start))
    }

    /// Seconds from `now` to the last step, at the pace since `from`.
    pub fn time_to_finish(&self, from: f64, now: f64) -> Option<f64> {
        let latest = self.latest()?;
        Some(latest.total?.checked_sub(latest.step)? as f64 / self.rate(from, now)?)
    }
}
