//! Which causes are reported, and in what order.

use crate::diagnosis::situation::Diagnosis;
use std::collections::BTreeSet;

/// A cause that explains less than this share of the growth is left out.
pub const MIN_SHARE: f64 = 0.15;
/// A cause with this share explains most of the growth. An `unknown` cause is reported only from this share.
pub const MAIN_SHARE: f64 = 0.5;

/// Known causes first, and among them the largest.
pub fn ranked(mut all: Vec<Diagnosis>) -> Vec<Diagnosis> {
    all.retain(|it| it.share() >= if it.cause.kind.is_known() { MIN_SHARE } else { MAIN_SHARE });
    all.sort_by(|a, b| b.cause.kind.is_known().cmp(&a.cause.kind.is_known()).then(b.share().total_cmp(&a.share())));
    // Two lists under one variable may share their items and have the same fix, so report only the first.
    let variable =
        |it: &Diagnosis| it.cause.holder.as_ref().and_then(|it| it.split(['.', '[']).next().map(str::to_owned));
    let mut told = BTreeSet::new();
    all.retain(|it| variable(it).is_none_or(|variable| told.insert((variable, it.cause.fix.clone()))));
    all
}
