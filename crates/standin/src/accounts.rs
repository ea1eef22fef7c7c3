//! What each process holds on each card: one file for a card, with its peaks and then a line for each process.
//!
//! With `overdraws`, the card refuses a request only once. PyTorch then frees its cache and asks again, which is where
//! a real device would raise its OOM error. The card grows by just enough instead, so its peak is what the job needs.
//!
//! Memory outside PyTorch's allocator is estimated. A rehearsal uses the high end of those estimates to decide when to
//! refuse a request. So a job that passes has been tried under the most pressure that it could meet.

use crate::machine::MACHINE;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};

/// A number of bytes, with the least and the most that a real device might take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub bytes: u64,
    pub low: u64,
    pub high: u64,
}

impl Estimate {
    pub fn exact(bytes: u64) -> Self {
        Self::within(bytes, 0)
    }

    pub fn within(bytes: u64, error: u64) -> Self {
        Self { bytes, low: bytes.saturating_sub(error), high: bytes + error }
    }

    /// For what a real device may or may not take.
    pub fn possible(bytes: u64) -> Self {
        Self { high: bytes, ..Self::default() }
    }

    fn with(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        let [bytes, low, high] = [(self.bytes, other.bytes), (self.low, other.low), (self.high, other.high)]
            .map(|(own, theirs)| combine(own, theirs));
        Self { bytes, low, high }
    }

    pub fn plus(self, other: Self) -> Self {
        self.with(other, u64::saturating_add)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(' ').map(|it| it.parse().ok());
        Some(Self { bytes: numbers.next()??, low: numbers.next()??, high: numbers.next()?? })
    }
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} {} {}", self.bytes, self.low, self.high)
    }
}

struct Card {
    file: File,
    peak: Estimate,
    holdings: BTreeMap<u32, Estimate>,
}

thread_local!(static WAS_REFUSED: Cell<bool> = const { Cell::new(false) });

/// A driver frees a process's memory when it ends, however it ends.
pub fn is_alive(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/statm")).is_ok_and(|sizes| !sizes.starts_with("0 "))
}

impl Card {
    fn open(card: usize) -> io::Result<Self> {
        let path = MACHINE.directory.join(format!("card-{card}"));
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.lock()?;
        let mut text = String::new();
        file.read_to_string(&mut text)?;
        let entry = |line: &str| line.split_once(' ').and_then(|(pid, it)| pid.parse().ok().zip(Estimate::parse(it)));
        let holdings = text.lines().skip(1).filter_map(entry).filter(|&(pid, _)| is_alive(pid)).collect();
        Ok(Self { file, peak: text.lines().next().and_then(Estimate::parse).unwrap_or_default(), holdings })
    }

    fn held(&self) -> Estimate {
        self.holdings.values().fold(Estimate::possible(MACHINE.size_error_bytes), |sum, it| sum.plus(*it))
    }

    fn has_room(&self, request: Estimate) -> bool {
        let after = self.held().plus(request);
        if MACHINE.is_rehearsal {
            after.high <= MACHINE.bytes.max(self.peak.high)
        } else {
            after.bytes <= MACHINE.bytes
        }
    }

    fn change(&mut self, by: Estimate, combine: fn(u64, u64) -> u64) -> io::Result<()> {
        let own = self.holdings.entry(std::process::id()).or_default();
        *own = own.with(by, combine);
        let lines: String = self.holdings.iter().map(|(pid, held)| format!("{pid} {held}\n")).collect();
        let text = format!("{}\n{lines}", self.peak.with(self.held(), u64::max));
        self.file.rewind()?;
        self.file.write_all(text.as_bytes())?;
        self.file.set_len(text.len() as u64)
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // A fork by another thread would keep the lock past the file's closing.
        let _ = self.file.unlock();
    }
}

pub fn holdings(card: usize) -> BTreeMap<u32, u64> {
    Card::open(card).map(|it| it.holdings.iter().map(|(pid, held)| (*pid, held.bytes)).collect()).unwrap_or_default()
}

pub fn free_bytes(card: usize) -> u64 {
    MACHINE.bytes.saturating_sub(holdings(card).values().sum())
}

fn take(card: usize, request: Estimate, overdraws: bool) -> bool {
    Card::open(card)
        .is_ok_and(|mut it| (overdraws || it.has_room(request)) && it.change(request, u64::saturating_add).is_ok())
}

/// Charges a request that may come from PyTorch's allocator, which frees its cache after a refusal and asks again.
/// Returns whether the request was granted.
pub fn charge(card: usize, request: Estimate) -> bool {
    take(card, request, false) || {
        let is_last_try = WAS_REFUSED.replace(true) || !crate::system::caller().contains("libc10_cuda");
        MACHINE.overdraws && is_last_try && take(card, request, true)
    }
}

/// The request that `charge` was called for has been met.
pub fn end_request() {
    WAS_REFUSED.set(false);
}

/// Charges a request from a caller that would not ask again after a refusal.
pub fn charge_once(card: usize, request: Estimate) -> bool {
    take(card, request, MACHINE.overdraws)
}

pub fn refund(card: usize, request: Estimate) {
    let _ = Card::open(card).and_then(|mut it| it.change(request, u64::saturating_sub));
}
