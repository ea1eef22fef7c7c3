//! Jobs that fill memory once and then end: which causes they get, and which are taken back.

mod common;

use common::Bench;
use memwarden_judge::record::event::{End, Limit, Start};
use memwarden_judge::record::evidence::{Census, Node, ProcessUse, Rise, Site, Snapshot, Trace};
use memwarden_judge::{Fact, PoolId};

const MIB: u64 = 1 << 20;
const PID: u32 = 7;
const BASE: u64 = 100 * MIB;
const SECONDS: u64 = 60;
const BYTES_PER_S: u64 = 10 * MIB;
const FILLED: u64 = SECONDS * BYTES_PER_S;
const AMPLE_LIMIT: u64 = 100 * FILLED;

fn trial(limit_bytes: u64) -> Bench {
    Bench::start(Start { diagnose: true, ..Start::default() }, &PoolId::Host, limit_bytes as f64)
}

/// Fills `FILLED` bytes at a steady rate in `site`, with two censuses. `census` is given the bytes filled so far.
fn fill(mut bench: Bench, site: Option<Site>, census: impl Fn(u64) -> Census) -> Bench {
    for second in 1..=SECONDS {
        let (t, filled) = (second as f64, second * BYTES_PER_S);
        let used = BASE + filled;
        let processes = vec![ProcessUse(PID, used, 0)];
        bench.sample(t, &PoolId::Host, used as f64, used as f64);
        bench.publish(t, Fact::Snapshot(Snapshot { used, own: used, count: 1, processes, ..Snapshot::default() }));
        if [SECONDS / 2, SECONDS].contains(&second) {
            let kept = vec![Rise { site: site.clone(), bytes: BYTES_PER_S }];
            bench.publish(t, Fact::Trace(Trace { episode: second, pid: PID, kept, at_peak: Vec::new() }));
            bench.publish(t, Fact::Census(Census { pid: PID, used, ..census(filled) }));
        }
        bench.decide(t);
    }
    bench
}

fn exit(mut bench: Bench, status: i32) -> Bench {
    let t = SECONDS as f64 + 0.1;
    bench.judge.close();
    bench.publish(t, Fact::End(End::exited(status)));
    bench.conclude(t);
    bench
}

fn kinds(bench: &Bench) -> Vec<&str> {
    bench.summary().causes.iter().map(|cause| cause.kind.name()).collect()
}

/// A census that finds no holder, because one statement is still building its result.
fn in_one_statement(_: u64) -> Census {
    let statement = Site { file: "job.py".into(), line: 3, ..Site::default() };
    Census { stages: Census::USER_STAGE, statement: Some(statement.into()), ..Census::default() }
}

#[test]
fn an_array_that_is_now_full_is_harmless() {
    let ended = |is_preallocated: bool| {
        let census = |bytes| {
            let unfilled_bytes = if is_preallocated { FILLED - bytes } else { 0 };
            let capacity = if unfilled_bytes > 0 { 1000 } else { 0 };
            let array = Node { label: "buffer".into(), address: 1, bytes, unfilled_bytes, capacity, ..Node::default() };
            Census { stages: Census::USER_STAGE, nodes: vec![array], ..Census::default() }
        };
        exit(fill(trial(AMPLE_LIMIT), None, census), 0)
    };
    assert_eq!(kinds(&ended(false)), ["retained_objects"]);
    assert_eq!(ended(true).summary().causes, []);
}

#[test]
fn a_job_that_completed_within_its_limit_was_not_too_large() {
    let bench = fill(trial(AMPLE_LIMIT), None, in_one_statement);
    assert_eq!(kinds(&exit(bench.clone(), 1)), ["too_large"]);
    assert_eq!(exit(bench, 0).summary().causes, []);
}

#[test]
fn a_census_that_ran_out_of_budget_still_names_the_line_and_the_call() {
    let within = Some("pandas.io.parsers.readers.read_csv".to_owned());
    let site = Site { file: "job.py".into(), line: 12, within, ..Site::default() };
    let bench = exit(fill(trial(AMPLE_LIMIT), Some(site), |_| Census::default()), 0);
    assert_eq!(kinds(&bench), ["unknown"]);
    let cause = &bench.summary().causes[0];
    assert_eq!((cause.file.as_deref(), cause.line), (Some("job.py"), Some(12)));
    assert!(cause.summary.contains("within `pandas.io.parsers.readers.read_csv` (the census ran out"), "{cause:?}");
    assert!(cause.fix.contains("chunksize="), "{cause:?}");
}

#[test]
fn a_job_that_passed_a_declared_limit_is_still_too_large() {
    assert_eq!(kinds(&exit(fill(trial(FILLED), None, in_one_statement), 0)), ["too_large"]);
}

#[test]
fn a_job_that_passed_a_declared_limit_keeps_its_forecast_with_or_without_spill() {
    let keeps_forecast = |bytes: u64, spills: u64| {
        let mut bench = trial(bytes);
        let limit = Limit { bytes, source: "test".into(), spills_from: spills * bytes / 10 * 9, ..Limit::default() };
        bench.publish(0.0, Fact::Limit(limit));
        let bench = fill(bench, None, in_one_statement);
        assert!(bench.has_forecast());
        exit(bench, 0).has_forecast()
    };
    for spills in [0, 1] {
        assert_eq!([FILLED, BASE + FILLED + 50 * MIB].map(|limit| keeps_forecast(limit, spills)), [true, false]);
    }
}
