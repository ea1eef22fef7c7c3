//! The pools beside the host. To add one, write a `Sensor` and list it in `Pools::new`.

use super::job::Job;
use crate::{Gauge, Ledger};
use memwarden_judge::event::{ADDRESS_SPACE, SHM};
use memwarden_sensors::{Process, Reading, shm_reading};

/// Gives a reading, or `None` while its pool does not exist.
type Sensor = Box<dyn FnMut(&Job) -> Option<Reading>>;

/// A job may lower its own limit at any time, but looking is not free.
const READINGS_PER_LOOK: u32 = 8;

pub struct Pools(Vec<(Gauge, Sensor)>);

impl Pools {
    pub fn new() -> Self {
        let shm: Sensor = Box::new(|_| shm_reading());
        Self(vec![(Gauge::new(SHM), shm), (Gauge::new(ADDRESS_SPACE), address_space())])
    }

    /// Says whether any of them is moving.
    pub fn read(&mut self, t: f64, job: &Job, ledger: &mut Ledger) -> bool {
        let mut moving = false;
        for (gauge, sensor) in &mut self.0 {
            if let Some(reading) = sensor(job) {
                gauge.add(ledger, t, &reading, || false);
                gauge.flush_if_due(ledger, t);
                moving |= !gauge.is_calm(t);
            }
        }
        moving
    }

    pub fn flush(&mut self, t: f64, ledger: &mut Ledger) {
        self.0.iter_mut().for_each(|(gauge, _)| gauge.flush(ledger, t));
    }
}

/// `ulimit -v` binds each process alone, so the largest stands for the job.
fn address_space() -> Sensor {
    let (mut limit, mut readings) = (None, 0u32);
    Box::new(move |job| {
        let (pid, member) = job.largest()?;
        if readings % READINGS_PER_LOOK == 0 || readings < READINGS_PER_LOOK {
            limit = Process(pid).address_space_limit();
        }
        readings = readings.wrapping_add(1);
        let (limit_bytes, used_bytes) = (limit?, member.stat.virtual_bytes);
        Some(Reading { limit_bytes, limit_source: "ulimit -v".into(), used_bytes, ..Reading::default() })
    })
}
