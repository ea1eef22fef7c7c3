//! The rescue ladder on scripted jobs.

use memwarden_judge::event::{Limit, Progress, Sample};
use memwarden_judge::rescue::{Action, Entry, Ladder, Rescue};
use memwarden_judge::{Event, Fact, Judge};

const LIMIT: f64 = 1e10;

#[derive(Clone, Copy)]
struct Job {
    pool: &'static str,
    step_s: f64,
    steps: u64,
    /// The floor and the peak at a step, as shares of the limit.
    shape: fn(f64) -> (f64, f64),
    /// The share of its growth that relief gives back.
    garbage: f64,
    save_share: f64,
    host_share: f64,
}

const LEAK: Job = Job {
    pool: "host",
    step_s: 0.5,
    steps: 3000,
    shape: |step| (0.3 + step / 1000.0, 0.31 + step / 1000.0),
    garbage: 0.0,
    save_share: 0.0,
    host_share: 1.0,
};

/// How often it was relieved, and the floor at which it was asked to save. It panics if the job would be killed.
fn run(job: Job) -> (u32, Option<f64>) {
    let (mut judge, mut ladder, pool) = (Judge::default(), Ladder::new(job.host_share), job.pool.to_owned());
    let limit = Limit { pool: pool.clone(), bytes: LIMIT as u64, ..Limit::default() };
    judge.observe(&Event { t: 0.0, fact: Fact::Limit(limit) });
    let ready = Rescue::Ready {
        by: String::new(),
        counts_steps: true,
        memory_bytes: (job.save_share * LIMIT) as u64,
        disk_bytes: 0,
    };
    ladder.observe(&Entry { at_s: 0.0, what: ready });
    let (mut reliefs, mut freed) = (0, 0.0);
    for step in 1..=job.steps {
        let (t, (floor, peak)) = (step as f64 * job.step_s, (job.shape)(step as f64));
        let (floor, peak) = (floor - freed, peak - freed);
        assert!(peak < job.host_share, "killed at step {step}");
        let (low, high) = ((floor * LIMIT) as u64, (peak * LIMIT) as u64);
        judge.observe(&Event { t, fact: Fact::Progress(Progress { step, total: Some(job.steps), batches: false }) });
        let sample = Sample { pool: pool.clone(), floor: low, peak: high, ..Sample::default() };
        judge.observe(&Event { t, fact: Fact::Sample(sample) });
        match ladder.decide(t, &judge, &pool) {
            Some(Action::Relieve { pool }) => {
                let share = job.garbage * (floor - (job.shape)(0.0).0);
                (reliefs, freed) = (reliefs + 1, freed + share);
                ladder.expect_answers(&pool, 1);
                let what = Rescue::Relieved { pool, pid: 1, freed_bytes: (share * LIMIT) as u64 };
                ladder.observe(&Entry { at_s: t, what });
            }
            Some(Action::Save { .. }) => return (reliefs, Some(floor)),
            None => {}
        }
    }
    (reliefs, None)
}

fn saves_between(job: Job, low: f64, high: f64) {
    let (reliefs, floor) = run(job);
    assert!(reliefs == 1 && floor.is_some_and(|floor| (low..high).contains(&floor)), "{reliefs} {floor:?}");
}

#[test]
fn a_leak_is_relieved_once_and_saved_late_at_any_time_scale_in_any_pool() {
    for (step_s, pool) in [(0.1, "host"), (1.0, "cuda:0"), (600.0, "host")] {
        saves_between(Job { step_s, pool, ..LEAK }, 0.9, 0.96);
    }
}

#[test]
fn room_is_kept_for_a_recurring_peak_for_the_save_and_for_another_killer() {
    let evaluating = |step: f64| (0.3 + step / 1000.0, 0.3 + step / 1000.0 + 0.3 * f64::from(step % 100.0 == 0.0));
    saves_between(Job { shape: evaluating, ..LEAK }, 0.6, 0.67);
    saves_between(Job { save_share: 0.25, ..LEAK }, 0.65, 0.72);
    saves_between(Job { host_share: 0.8, ..LEAK }, 0.7, 0.77);
}

#[test]
fn relief_is_repeated_only_while_it_helps() {
    let (reliefs, saved) = run(Job { garbage: 1.0, ..LEAK });
    assert!((4..7).contains(&reliefs) && saved.is_none(), "{reliefs} {saved:?}");
    let (reliefs, saved) = run(Job { garbage: 0.02, ..LEAK });
    assert!(reliefs == 1 && saved.is_some(), "{reliefs} {saved:?}");
}

#[test]
fn jobs_that_will_not_reach_the_limit_are_left_alone() {
    let full = |_| (0.96, 0.98);
    let levels_off = |step: f64| ((0.3 + step / 1000.0).min(0.88), (0.3 + step / 1000.0).min(0.88));
    let epochs = |step: f64| (0.3 + step % 50.0 / 100.0, 0.31 + step % 50.0 / 100.0);
    assert_eq!(run(Job { shape: full, ..LEAK }), (0, None));
    assert_eq!(run(Job { shape: levels_off, ..LEAK }), (0, None));
    // A steep climb to 80% may be relieved once, which does no harm.
    assert!(matches!(run(Job { shape: epochs, ..LEAK }), (0 | 1, None)));
    assert_eq!(run(Job { steps: 640, ..LEAK }), (0, None));
}

#[test]
fn a_long_first_step_is_no_leak() {
    let (mut judge, mut ladder) = (Judge::default(), Ladder::new(1.0));
    let limit = Limit { pool: "host".into(), bytes: LIMIT as u64, ..Limit::default() };
    judge.observe(&Event { t: 0.0, fact: Fact::Limit(limit) });
    let what = Rescue::Ready { by: String::new(), counts_steps: true, memory_bytes: 0, disk_bytes: 0 };
    ladder.observe(&Entry { at_s: 0.0, what });
    for percent in 30..97 {
        let (t, used) = (f64::from(percent), (f64::from(percent) * LIMIT / 100.0) as u64);
        let sample = Sample { pool: "host".into(), floor: used, peak: used, ..Sample::default() };
        judge.observe(&Event { t, fact: Fact::Sample(sample) });
        assert_eq!(ladder.decide(t, &judge, "host"), None);
    }
}
