//! A job's memory goes when it ends. That must not take back the forecast which its cause is drawn from.

use memwarden_judge::event::{HOST, Limit, Sample};
use memwarden_judge::{Event, Fact, Judge};

const LIMIT: f64 = 1e9;

fn sample(judge: &mut Judge, t: f64, share: f64) -> Vec<Fact> {
    let bytes = (share * LIMIT) as u64;
    let sample = Sample { pool: HOST.into(), floor: bytes, peak: bytes, ..Sample::default() };
    judge.observe(&Event { t, fact: Fact::Sample(sample) })
}

/// Gains a hundredth of the limit each second, until `end_s`.
fn leaked(end_s: u32) -> Judge {
    let mut judge = Judge::default();
    let limit = Limit { pool: HOST.into(), bytes: LIMIT as u64, source: "test".into(), ..Limit::default() };
    judge.observe(&Event { t: 0.0, fact: Fact::Limit(limit) });
    (1..=end_s).map(f64::from).for_each(|t| _ = sample(&mut judge, t, t / 100.0));
    assert_eq!(judge.trends().count(), 1);
    judge
}

#[test]
fn a_job_that_hangs_at_its_limit_and_then_shrinks_keeps_its_forecast_for_a_while() {
    let mut judge = leaked(99);
    (100..160).for_each(|t| _ = sample(&mut judge, t.into(), 0.99));
    (160..170).for_each(|t| _ = sample(&mut judge, t.into(), 0.99 - f64::from(t - 159) / 11.0));
    assert_eq!(judge.trends().count(), 1);
    (170..260).for_each(|t| _ = sample(&mut judge, t.into(), 0.08));
    assert_eq!(judge.trends().count(), 0);
}

#[test]
fn the_sample_after_the_end_withdraws_nothing() {
    let mut judge = leaked(92);
    assert_eq!(sample(&mut judge.clone(), 200.0, 0.01).len(), 2);
    judge.close();
    assert_eq!(sample(&mut judge, 200.0, 0.01), []);
}
