//! The one way that facts go: to the recording, the judge, the summary, and whoever is listening.

use crate::recording::Recorder;
use memwarden_judge::diagnosis::Evidence;
use memwarden_judge::{Event, Fact, Judge, Summary};

/// Sees each event, with the summary that includes it. It runs on the sampling thread, so it must not block.
pub type Observer = Box<dyn FnMut(&Event, &Summary) + Send>;

pub struct Ledger {
    pub judge: Judge,
    pub evidence: Evidence,
    pub summary: Summary,
    recorder: Option<Recorder>,
    observers: Vec<Observer>,
    latest_t: f64,
}

impl Ledger {
    pub fn new(recorder: Option<Recorder>, observers: Vec<Observer>) -> Self {
        let (judge, evidence) = Default::default();
        Self { judge, evidence, summary: Summary::new(), recorder, observers, latest_t: 0.0 }
    }

    pub fn publish(&mut self, t: f64, fact: Fact) {
        self.latest_t = self.latest_t.max((t * 1000.0).round() / 1000.0);
        let event = Event { t: self.latest_t, fact };
        let failure = self.recorder.as_mut().and_then(|recorder| recorder.write(&event).err());
        self.summary.observe(&event);
        self.evidence.observe(&event);
        for observer in &mut self.observers {
            observer(&event, &self.summary);
        }
        if let Some(failure) = failure {
            self.note(t, format!("{failure}; the job goes on"));
        }
        for finding in self.judge.observe(&event) {
            self.publish(t, finding);
        }
    }

    /// Says something once.
    pub fn note(&mut self, t: f64, note: String) {
        if !self.summary.notes.contains(&note) {
            self.publish(t, Fact::Note(note));
        }
    }
}
