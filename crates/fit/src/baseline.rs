//! How an answer differs from an earlier one.

use memwarden_judge::record::answer::{Answer, Difference, Need, PartChange};
use std::collections::BTreeSet;

/// Returns a difference for each pool that either answer has.
pub fn compare(before: &Answer, now: &Answer, max_increase: Option<f64>) -> Vec<Difference> {
    let only_before = before.pools.iter().filter(|it| !now.pools.iter().any(|other| other.name == it.name));
    let compare_pool = |pool: &Need| {
        let of = |answer: &Answer| answer.pools.iter().find(|it| it.name == pool.name).cloned().unwrap_or_default();
        let (before, now) = (of(before), of(now));
        let uses: BTreeSet<_> = before.bill.0.iter().chain(&now.bill.0).map(|it| it.purpose).collect();
        let change = |purpose| now.bill.bytes(&[purpose]).wrapping_sub(before.bill.bytes(&[purpose])) as i64;
        let mut bill: Vec<_> =
            uses.into_iter().map(|it| PartChange { purpose: it, change_bytes: change(it) }).collect();
        bill.retain(|it| it.change_bytes != 0);
        bill.sort_by_key(|it| std::cmp::Reverse(it.change_bytes.unsigned_abs()));
        Difference {
            name: pool.name.clone(),
            before_bytes: before.need_bytes,
            need_bytes: now.need_bytes,
            is_too_much: max_increase.is_some_and(|it| now.need_bytes as f64 > before.need_bytes as f64 * (1.0 + it)),
            bill,
        }
    };
    now.pools.iter().chain(only_before).map(compare_pool).collect()
}
