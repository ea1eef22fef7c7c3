//! A pool on its own thread. While its use is steady, that thread polls for a change, so the watcher's loop can sleep.

use super::super::background::Work;
use super::super::sender::{Command, Sender};
use super::pool::{Observation, Pool, Query};
use memwarden_judge::Fact;
use std::time::Duration;

pub type Readout = (Option<Observation>, Vec<Fact>);

pub struct Reader {
    pool: Box<dyn Pool>,
    sender: Sender,
    poll_s: Option<f64>,
}

impl Reader {
    pub fn new(pool: Box<dyn Pool>, sender: Sender) -> Self {
        Self { pool, sender, poll_s: None }
    }
}

impl Work<Query, Readout> for Reader {
    fn answer(&mut self, query: Query) -> Readout {
        let mut facts = Vec::new();
        self.poll_s = query.poll_s;
        (self.pool.read(&query, &mut facts), facts)
    }

    fn poll_interval(&self) -> Option<Duration> {
        self.poll_s.map(Duration::from_secs_f64)
    }

    fn poll(&mut self) {
        if self.pool.has_moved() {
            self.poll_s = None;
            self.sender.send(Command::Tick);
        }
    }
}
