//! Reading a process's stack while it grows, on a thread apart from the sampling.

use super::attribution::{Attribution, RiseStack};
use super::sender::Sender;
use super::spill::Spill;
use super::stacks::Stacks;
use memwarden_judge::Fact;
use memwarden_judge::action::TracePlan;
use memwarden_judge::record::evidence::{Site, Trace};
use memwarden_sensors::Process;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// Each stack takes a few hundred microseconds to read, and this many settle which line it is.
const MAX_STACKS: usize = 600;
/// Spilled memory is counted as soon as it is allocated. Filling this much takes long enough to read the line's stack.
const MIN_SPILLED_RISE: u64 = 16 << 20;
/// A process that fills such a block takes this many faults, or gains this much, in this time. It may wait for a core.
const MIN_FILLING_FAULTS: u64 = 64;
const MIN_FILLING_BYTES: u64 = 256 << 10;
const FILLING_WAIT: Duration = Duration::from_millis(10);
/// The shortest that Linux grants.
const TIME_SLICE: Duration = Duration::from_micros(100);
/// How long the job's exit may wait for a trace in progress to report.
const STOP_TIMEOUT: Duration = Duration::from_millis(100);

/// Under `--spill`, with what the process had spilled before the rise.
type Spilling = Option<(Arc<Spill>, u64)>;

pub struct Tracer {
    plans: mpsc::Sender<(u32, TracePlan, Spilling)>,
    /// Traces that are under way or queued.
    pending: Arc<AtomicUsize>,
    stop: Arc<AtomicBool>,
}

impl Tracer {
    pub fn spawn(sender: Sender) -> Option<Self> {
        let (plans, inbox) = mpsc::channel::<(u32, TracePlan, Spilling)>();
        let (pending, stop) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let tracer = Self { plans, pending: pending.clone(), stop: stop.clone() };
        let work = move || {
            ask_for_short_slices();
            let mut stacks = Stacks::default();
            for ((pid, plan, spilling), episode) in inbox.iter().zip(0..) {
                match stacks.attach(pid) {
                    Ok(()) => _ = trace(pid, plan, spilling, episode, &mut stacks, &sender, &stop),
                    Err(Some(reason)) if Process(pid).stat().is_some_and(|stat| !stat.ended) => {
                        sender.tell(Fact::Note(format!(
                            "Python stacks can't be read ({reason}), so a line may be missing"
                        )));
                    }
                    Err(_) => {}
                }
                pending.fetch_sub(1, Relaxed);
            }
        };
        std::thread::Builder::new().name("tracer".into()).spawn(work).ok().map(|_| tracer)
    }

    /// A trace of steady growth may queue behind another. A trace of a jump may not, since the jump would be over by
    /// then.
    pub fn start(&self, pid: u32, plan: TracePlan, spilling: Spilling) {
        if self.pending.load(Relaxed) <= usize::from(plan.can_wait) {
            self.pending.fetch_add(1, Relaxed);
            let _ = self.plans.send((pid, plan, spilling));
        }
    }

    /// Gives a trace in progress a moment to report.
    pub fn stop(&self) {
        self.stop.store(true, Relaxed);
        let asked = Instant::now();
        while self.pending.load(Relaxed) > 0 && asked.elapsed() < STOP_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// On busy cores this thread would wake milliseconds late, after the allocation that it is to catch. Since Linux 6.12
/// a thread with a shorter time slice runs sooner, with no more of the CPU in all. Earlier kernels ignore the request.
fn ask_for_short_slices() {
    // SAFETY: the structure is plain integers, both calls are given its size, and they concern only this thread.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let is_read = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) == 0;
        if is_read && attr.sched_policy == libc::SCHED_OTHER as u32 {
            attr.sched_runtime = TIME_SLICE.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

fn trace(
    pid: u32,
    mut plan: TracePlan,
    mut spilling: Spilling,
    episode: u64,
    stacks: &mut Stacks,
    sender: &Sender,
    stop: &AtomicBool,
) -> Option<()> {
    let statm = Process(pid).open("statm")?;
    let mut size = Process::anon_bytes(&statm)?;
    let (mut lines, mut at_peak) = (Attribution::default(), RiseStack::default());
    let (mut peak, mut reported, mut stacks_read) = (size, size, 0);
    let started = Instant::now();
    let mut last_rise = started;
    let report = |kept: &RiseStack, at_peak: &RiseStack| {
        if at_peak.0.iter().chain(&kept.0).any(|rise| rise.site.is_some()) {
            sender.tell(Fact::Trace(Trace { episode, pid, at_peak: at_peak.by_line(), kept: kept.by_line() }));
        }
    };
    while last_rise.elapsed() < plan.idle_timeout
        && started.elapsed() < plan.timeout
        && stacks_read < MAX_STACKS
        && !stop.load(Relaxed)
    {
        std::thread::sleep(plan.poll);
        let Some(now) = Process::anon_bytes(&statm) else { break };
        if let Some((spill, had)) = &mut spilling {
            let held = spill.held().get(&pid).copied().unwrap_or(0);
            lines.kept.release(had.saturating_sub(held));
            if let Some(rise) = held.checked_sub(std::mem::replace(had, held)).filter(|it| *it >= MIN_SPILLED_RISE) {
                lines.kept.add(site_if_filling(pid, stacks), rise);
                (last_rise, stacks_read) = (Instant::now(), stacks_read + 1);
                if now + held > peak {
                    peak = now + held;
                    at_peak.clone_from(&lines.kept);
                }
            }
        }
        let before = std::mem::replace(&mut size, now);
        lines.observe(before, now, last_rise.elapsed(), plan.min_rise);
        if now <= before {
            if lines.kept.0.last().is_some_and(|rise| rise.site.is_none() && rise.bytes > plan.finest_after) {
                (plan.poll, plan.min_rise) = (TracePlan::FINEST_POLL, TracePlan::FINEST_RISE);
            }
            continue;
        }
        last_rise = Instant::now();
        if now > peak {
            peak = now;
            at_peak.clone_from(&lines.kept);
        }
        if plan.record_every.is_some_and(|bytes| now >= reported + bytes) && lines.confirmed.is_some() {
            reported = now;
            report(&lines.kept, &at_peak);
        }
        if lines.uncredited >= plan.min_rise {
            (lines.seen, stacks_read) = (stacks.site(pid), stacks_read + 1);
        }
    }
    report(&lines.kept, &at_peak);
    Some(())
}

/// A spilled block may be left untouched, and then the stack shows whatever came next.
fn site_if_filling(pid: u32, stacks: &mut Stacks) -> Option<Site> {
    let is_filling = || {
        let before = Process(pid).stat();
        std::thread::sleep(FILLING_WAIT);
        before.zip(Process(pid).stat()).is_some_and(|(before, now)| {
            now.minor_faults >= before.minor_faults + MIN_FILLING_FAULTS
                || now.resident_bytes > before.resident_bytes + MIN_FILLING_BYTES
        })
    };
    let site = is_filling().then(|| stacks.site(pid)).flatten();
    site.filter(|_| is_filling())
}
