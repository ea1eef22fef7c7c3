//! The one path for all facts: to the recording, the judge and the observers.

use crate::recording::Recorder;
use memwarden_judge::{Event, Fact, Judge, Summary};

/// Sees each event, with the summary that includes it. It runs on the watcher's thread, so it must not block.
pub type Observer = Box<dyn FnMut(&Event, &Summary) + Send>;

pub struct Ledger {
    pub judge: Judge,
    recorder: Option<Recorder>,
    observers: Vec<Observer>,
    latest_t: f64,
}

impl Ledger {
    pub fn new(recorder: Option<Recorder>, observers: Vec<Observer>) -> Self {
        Self { judge: Judge::default(), recorder, observers, latest_t: 0.0 }
    }

    pub fn summary(&self) -> &Summary {
        self.judge.summary()
    }

    pub fn publish(&mut self, t: f64, fact: Fact) {
        self.latest_t = self.latest_t.max((t * 1000.0).round() / 1000.0);
        let event = Event { t: self.latest_t, fact };
        let failure = self.recorder.as_mut().and_then(|recorder| recorder.write(&event).err());
        let findings = self.judge.observe(&event);
        for observer in &mut self.observers {
            observer(&event, self.judge.summary());
        }
        if let Some(failure) = failure {
            self.note(t, format!("{failure}; the job goes on"));
        }
        self.publish_all(t, findings);
    }

    pub fn publish_all(&mut self, t: f64, facts: impl IntoIterator<Item = Fact>) {
        for fact in facts {
            match fact {
                Fact::Note(note) => self.note(t, note),
                fact => self.publish(t, fact),
            }
        }
    }

    /// Says something once.
    pub fn note(&mut self, t: f64, note: String) {
        if !self.summary().notes.contains(&note) {
            self.publish(t, Fact::Note(note));
        }
    }
}
