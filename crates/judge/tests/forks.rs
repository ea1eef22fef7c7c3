//! Growth that forks' sizes don't show is either their number, or the pages that they copy.

use memwarden_judge::diagnosis::{Evidence, Window};
use memwarden_judge::evidence::{Snapshot, Survey};
use memwarden_judge::finding::CauseKind;
use memwarden_judge::{Event, Fact, Judge, Summary};

fn cause(count_at: fn(u32) -> u32) -> CauseKind {
    let mut evidence = Evidence::default();
    for second in 0..40 {
        let (own, copied) = (100 << 20, u64::from(second) << 22);
        let snapshot =
            Snapshot { used: own + copied, count: count_at(second), own, maybe_copied: copied, ..Snapshot::default() };
        for fact in [Fact::Snapshot(snapshot), Fact::Survey(Survey { copied: Some(copied), ..Survey::default() })] {
            evidence.observe(&Event { t: second.into(), fact });
        }
    }
    evidence.explain_growth(&Judge::default(), &Summary::new(), Window { since: 0.0, until: 40.0 })[0].cause.kind
}

#[test]
fn workers_that_start_together_and_copy_pages_are_not_too_many() {
    assert_eq!(cause(|second| if second < 2 { 1 } else { 9 }), CauseKind::CopyOnWrite);
}

#[test]
fn workers_that_go_on_arriving_are() {
    assert_eq!(cause(|second| 1 + 4 * (second / 15)), CauseKind::TooManyProcesses);
}
