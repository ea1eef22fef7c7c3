//! Which line a process's growth belongs to.
//!
//! A stack taken after a short allocation shows whatever follows it. So a rise is credited to a line only when
//! the process was growing both just before and just after its stack was read.

use memwarden_judge::record::evidence::{Rise, Site};
use std::mem::{replace, take};
use std::time::Duration;

const MAX_LINES: usize = 8;
/// Only the inside of one large block grows by whole huge pages: its ends take small ones.
const HUGE_PAGE: u64 = 2 << 20;
/// Clearing a huge page can take several polls, in a virtual machine or on busy cores.
const HUGE_PAGE_WAIT: Duration = Duration::from_millis(25);
/// A rise under this size, and under this fraction of the previous rise, is not part of the same allocation.
const MAX_STRAY_BYTES: u64 = 64 << 10;
const STRAY_FRACTION: u64 = 16;

#[derive(Default)]
pub struct Attribution {
    pub kept: RiseStack,
    /// Growth that has not been credited to a line yet.
    pub uncredited: u64,
    /// The stack that was read after the last rise.
    pub seen: Option<Site>,
    pub confirmed: Option<Site>,
    last_rise: u64,
    in_huge_pages: bool,
    awaits_huge_page: bool,
}

impl Attribution {
    /// Takes one poll.
    pub fn observe(&mut self, before: u64, now: u64, since_rise: Duration, min_rise: u64) {
        if now == before && self.in_huge_pages && since_rise < HUGE_PAGE_WAIT {
            self.awaits_huge_page = true;
            return;
        }
        let rise = now.saturating_sub(before);
        self.in_huge_pages = rise > 0 && rise.is_multiple_of(HUGE_PAGE);
        let waited = replace(&mut self.awaits_huge_page, false);
        let is_stray = rise < MAX_STRAY_BYTES.min(replace(&mut self.last_rise, rise) / STRAY_FRACTION);
        if rise == 0 || is_stray || (waited && !self.in_huge_pages) {
            self.end_rise(min_rise);
        }
        self.kept.release(before.saturating_sub(now));
        self.uncredited += rise;
        if let Some(site) = self.seen.take() {
            self.kept.add(Some(site.clone()), take(&mut self.uncredited));
            self.confirmed = Some(site);
        }
    }

    /// The end of a rise is credited to the line that was seen making it. A stack is read at each `min_rise`, so that
    /// remainder is seldom much larger.
    fn end_rise(&mut self, min_rise: u64) {
        let (seen, tail) = (self.seen.take(), take(&mut self.uncredited));
        let line = self.confirmed.take().filter(|line| seen.is_none_or(|it| it == *line) || tail < 2 * min_rise);
        self.kept.add(line, tail);
    }
}

/// Rises that have not been released, oldest first.
#[derive(Clone, Default)]
pub struct RiseStack(pub Vec<Rise>);

impl RiseStack {
    pub fn add(&mut self, site: Option<Site>, bytes: u64) {
        match self.0.last_mut() {
            Some(last) if last.site == site => last.bytes += bytes,
            _ if bytes > 0 => self.0.push(Rise { site, bytes }),
            _ => {}
        }
    }

    /// The newest rise is released first, since temporaries are freed in that order.
    pub fn release(&mut self, mut bytes: u64) {
        while let Some(last) = self.0.last_mut().filter(|_| bytes > 0) {
            let taken = last.bytes.min(bytes);
            (last.bytes, bytes) = (last.bytes - taken, bytes - taken);
            self.0.pop_if(|last| last.bytes == 0);
        }
    }

    pub fn by_line(&self) -> Vec<Rise> {
        let mut lines: Vec<Rise> = Vec::new();
        for rise in &self.0 {
            match lines.iter_mut().find(|line| line.site == rise.site) {
                Some(line) => line.bytes += rise.bytes,
                None => lines.push(rise.clone()),
            }
        }
        lines.sort_by_key(|line| std::cmp::Reverse(line.bytes));
        lines.truncate(MAX_LINES);
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes credited to no line and to the one that every stack shows, given the growth in each millisecond.
    fn credited(rises: &[u64]) -> (u64, u64) {
        let (mut attribution, mut size, mut rose_at) = (Attribution::default(), 0, 0);
        for (rise, ms) in rises.iter().chain(&[0; 40]).zip(0..) {
            attribution.observe(size, size + rise, Duration::from_millis(ms - rose_at), HUGE_PAGE);
            if *rise > 0 {
                (size, rose_at) = (size + rise, ms);
                attribution.seen = (attribution.uncredited >= HUGE_PAGE).then(Site::default);
            }
        }
        let sum = |caught| attribution.kept.0.iter().filter(|it| it.site.is_some() == caught).map(|it| it.bytes).sum();
        (sum(false), sum(true))
    }

    #[test]
    fn a_block_that_is_filled_one_slow_huge_page_at_a_time_is_its_lines() {
        assert_eq!(credited(&[HUGE_PAGE, 0, 0, 0, 0].repeat(100)), (0, 100 * HUGE_PAGE));
    }

    #[test]
    fn the_line_that_runs_between_short_allocations_gets_none_of_them() {
        let block = HUGE_PAGE + 4096;
        assert_eq!(credited(&[block, 0, 0, 0, 0].repeat(100)), (100 * block, 0));
        assert_eq!(credited(&[block, 4096, 0, 0, 0].repeat(100)).1, 0);
        assert_eq!(credited(&[block, 0, 0, HUGE_PAGE, 0, 0].repeat(100)).1, 0);
        assert_eq!(credited(&[&[HUGE_PAGE][..], &[0; 30]].concat().repeat(100)), (100 * HUGE_PAGE, 0));
    }
}
