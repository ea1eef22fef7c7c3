//! One supervisor's recording, reduced to a summary and a timeline.

use crate::common::pool::PoolId;
use crate::summary::Pool;
use crate::summary::timeline::Timeline;
use crate::{Event, Summary};
use std::collections::BTreeSet;

/// What one supervisor recorded.
#[derive(Clone, Debug)]
pub struct Run {
    pub summary: Summary,
    pub timeline: Timeline,
}

impl Run {
    pub fn new(max_points: usize) -> Self {
        Self { summary: Summary::new(), timeline: Timeline::new(max_points) }
    }

    pub fn observe(&mut self, event: &Event) {
        self.summary.observe(event);
        self.timeline.observe(event, &self.summary);
    }

    pub(super) fn ranks(&self) -> BTreeSet<u32> {
        // Slurm numbers the launcher's tasks too, so the ranks of the largest world are the job's.
        let world = self.world_size();
        let processes = self.summary.processes.values().filter(|info| info.world_size == world);
        processes.filter_map(|info| info.rank).collect()
    }

    pub(super) fn world_size(&self) -> Option<u32> {
        self.summary.processes.values().filter_map(|info| info.world_size).max()
    }

    pub(super) fn fullness(&self) -> f64 {
        self.summary.pool(&PoolId::Host).map_or(0.0, fullness)
    }
}

pub(super) fn fullness(pool: &Pool) -> f64 {
    pool.peak_bytes as f64 / pool.limit_bytes.max(1) as f64
}
