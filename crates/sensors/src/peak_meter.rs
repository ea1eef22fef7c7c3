//! The host pool's highest use between two calls. The kernel's high-water marks can't be used: they count file cache,
//! and resetting one would disturb whoever else reads it.

use crate::Host;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// The pause after a reading, as a multiple of what readings cost.
const PAUSE_PER_COST: u32 = 250;
/// Bounds the wake-ups where readings are cheap.
const MIN_PAUSE: Duration = Duration::from_millis(20);
/// Bounds the gap in which a peak is missed where readings are slow.
const MAX_PAUSE: Duration = Duration::from_millis(500);

/// Samples on a thread of its own, which ends once this is dropped. It shares no lock, so forking is safe.
pub struct PeakMeter(Arc<AtomicU64>);

impl PeakMeter {
    pub fn start() -> Option<Self> {
        let (host, peak) = (Host::open().ok()?, Arc::new(AtomicU64::new(0)));
        let shared = Arc::downgrade(&peak);
        std::thread::Builder::new().name("memwarden-peaks".into()).spawn(move || sample(host, &shared)).ok()?;
        Some(Self(peak))
    }

    /// The most bytes seen in use since the last call; zero if no sample fell in that time.
    pub fn take(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}

fn sample(mut host: Host, shared: &Weak<AtomicU64>) {
    let mut cost = MIN_PAUSE / PAUSE_PER_COST;
    while let Some(peak) = shared.upgrade() {
        let began = Instant::now();
        if let Ok(reading) = host.read() {
            peak.fetch_max(reading.used_bytes, Relaxed);
        }
        drop(peak);
        // One reading that was kept waiting for a core must not leave a long gap.
        cost = began.elapsed().min(cost + cost / 4).max(MIN_PAUSE / PAUSE_PER_COST);
        std::thread::sleep((cost * PAUSE_PER_COST).min(MAX_PAUSE));
    }
}
