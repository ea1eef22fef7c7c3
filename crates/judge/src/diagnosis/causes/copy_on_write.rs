//! Forked workers copy their parent's pages, by changing the reference counts of the objects that they read.

use crate::common::pool::PoolId;
use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{Context, Diagnosis, Holder, HostGrowth, Rule, largest, lineage};
use crate::record::finding::CauseKind;

const KIND: CauseKind = CauseKind::named("copy_on_write");

/// Only a few forked processes are measured, so their copying needs to explain only this share of the unseen growth.
const MIN_SURVEYED_SHARE: f64 = 0.3;
/// A variable is named if it has this share of what the parent's variables hold, in at least this many Python objects.
const MIN_SHARE_OF_PARENT: f64 = 0.4;
const MIN_ITEMS: u64 = 1000;
/// Reading a larger item copies only its first page.
const MAX_ITEM_BYTES: u64 = 64 << 10;

const FIX: &str = "hold the data set in numpy, Arrow or torch arrays: reading a Python object writes its reference \
                   count, which copies its page";

pub struct CopyOnWrite;

impl Rule for CopyOnWrite {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn claims_unseen_growth(&self, growth: &HostGrowth) -> bool {
        let copying = growth.context.survey_rate(|survey| survey.copied);
        copying.is_some_and(|rate| rate > MIN_SURVEYED_SHARE * growth.rates.unseen)
    }

    fn host_growth(&self, growth: &HostGrowth, unseen: f64) -> Vec<Diagnosis> {
        // Use the last survey that has a figure, because no forked process is left to measure after the job dies.
        let copied = growth.context.evidence.surveys.iter().rev().find_map(|(_, survey)| survey.copied);
        let copied = size(copied.unwrap_or(0) as f64);
        let words = |gains| format!("forked processes have copied {copied} of their parent's pages, and copy {gains}");
        let mut diagnosis = growth.part(KIND, unseen, FIX, words);
        if let Some(Holder { path, node, .. }) = likeliest_read(growth.context) {
            let bytes = size(node.bytes as f64);
            diagnosis.cause.summary += &format!("; the parent's largest collection is `{path}` ({bytes})");
            diagnosis.cause.holder = Some(path);
        }
        vec![diagnosis]
    }
}

fn likeliest_read(context: Context) -> Option<Holder> {
    let has_forked = |pid| context.summary.processes.values().any(|it| it.forked && it.parent == pid);
    let (_, census) = context.evidence.censuses(&PoolId::Host).rfind(|(_, it)| has_forked(it.pid))?;
    // A data frame's Python objects are in its columns, so look at the nodes below the holder too.
    let is_of_objects = |it: &Holder| {
        let is_within = |&at: &usize| lineage(census, at).iter().any(|node| std::ptr::eq(*node, it.node));
        let items = (0..census.nodes.len()).filter(is_within).map(|at| census.nodes[at].items).max().unwrap_or(0);
        items >= MIN_ITEMS && it.node.bytes / items <= MAX_ITEM_BYTES
    };
    largest(census, MIN_SHARE_OF_PARENT * census.python_bytes() as f64).into_iter().find(is_of_objects)
}
