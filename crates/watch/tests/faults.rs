//! A panic in one part of the watching leaves the others at work.
#![cfg(target_os = "linux")]

use memwarden_judge::event::{End, HOST, SHM};
use memwarden_judge::{Event, Fact, Outcome, Summary};
use memwarden_sensors::Host;
use memwarden_watch::{Ledger, Options, Root, Watcher};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn a_panic_while_reading_one_pool_is_noted_and_the_other_is_still_read() {
    for (failing, sound, work) in [(SHM, HOST, "reading /dev/shm"), (HOST, SHM, "reading host memory")] {
        let (noted, notes) = mpsc::channel();
        let observer = move |event: &Event, _: &Summary| match &event.fact {
            Fact::Limit(limit) if limit.pool == failing => panic!("a fault"),
            Fact::Note(note) if note.contains(work) => noted.send(()).unwrap(),
            _ => {}
        };
        let options = Options {
            root: Root::Process(std::process::id()),
            started: Instant::now(),
            command: Vec::new(),
            limit: None,
            threshold: None,
            diagnose: false,
            inside: false,
            link: None,
            host: Host::open().unwrap(),
        };
        let watcher = Watcher::spawn(options, |_| Ledger::new(None, vec![Box::new(observer)])).unwrap();
        notes.recv_timeout(PATIENCE).unwrap();
        let summary = watcher.finish(End { exit_code: Some(3), signal: None }, PATIENCE).unwrap();
        assert_eq!((summary.outcome, summary.exit_code), (Outcome::Failed, Some(3)));
        assert_eq!(summary.pool(sound).unwrap().latest.pool, sound);
    }
}
