//! The verdict when a job ends, and the report as text.

use crate::alert_printer::PREFIX;
use crate::job::{self};
use crate::message::{self, Message, pool_name};
use crate::outcome::{headline, inference, missed_save};
use crate::spill;
use memwarden_judge::PoolId;
use memwarden_judge::Summary;
use memwarden_judge::common::size::{format_size, format_span};
use memwarden_judge::common::text::printable;
use memwarden_judge::common::text::shell_word;
use memwarden_judge::job::Job;
use memwarden_judge::record::finding::AlertKind;
use memwarden_judge::summary::{CRASHED_IN_CENSUS, Pool};

/// One for each rank of a typical node; `--json` has the rest.
const MAX_CAUSES: usize = 8;
/// A pool that stayed below this share of its limit played no part in how the job ended.
const MIN_VERDICT_SHARE: f64 = 0.5;

fn peak(pool: &Pool, summary: &Summary) -> String {
    let percent = 100.0 * pool.peak_bytes as f64 / pool.limit_bytes as f64;
    let (peak, limit) = (format_size(pool.peak_bytes), format_size(pool.limit_bytes));
    let mut text =
        format!("{} peaked at {peak} of {limit}, {percent:.0}% ({})", pool_name(&pool.name), pool.limit_source);
    if pool.limit_source == "machine" {
        text += "; that includes other programs";
    }
    if pool.peak_bytes > pool.limit_bytes && summary.spill.is_some() {
        text += "; that includes spilled memory";
    }
    if pool.swap_bytes > 0 {
        text += &format!("; the job can also use {} of swap before it is killed", format_size(pool.swap_bytes));
    }
    text
}

fn opening(summary: &Summary, worth_showing: impl Fn(&Pool) -> bool) -> Message {
    let mut message = Message::new(headline(summary));
    message
        .details
        .extend(summary.pools.iter().filter(|pool| worth_showing(pool)).map(|pool| ("note", peak(pool, summary))));
    message.details.extend(crate::rescue::totals(summary).map(|totals| ("note", totals)));
    let standing = summary.alerts.iter().rfind(|it| it.kind == AlertKind::Forecast && it.withdrawn_at_s.is_none());
    let growth = standing.and_then(|alert| {
        Some(format!("up to the warning, {} grew {}", pool_name(&alert.pool), message::growth(alert, summary)?))
    });
    let details = [growth, missed_save(summary), inference(summary)];
    message.details.extend(details.into_iter().flatten().map(|detail| ("note", detail)));
    message
}

/// A few lines for the end of the job's own log.
pub fn verdict(summary: &Summary, recording: Option<&str>) -> String {
    let mut opening = opening(summary, |pool| {
        pool.name == PoolId::Host || pool.peak_bytes as f64 > MIN_VERDICT_SHARE * pool.limit_bytes as f64
    });
    opening.details.extend(spill_notes(summary).map(|note| ("note", note)));
    opening.details.extend(summary.notes.iter().filter(|it| *it == CRASHED_IN_CENSUS).map(|it| ("note", it.clone())));
    if let Some(directory) = recording {
        opening = opening.with("more", format!("memwarden report {}", shell_word(directory)));
    }
    let causes = summary.causes.iter().map(message::cause);
    [opening].into_iter().chain(causes).map(|message| message.render(PREFIX)).collect()
}

fn spill_notes(summary: &Summary) -> impl Iterator<Item = String> {
    [spill::totals(summary), spill::hint(summary)].into_iter().flatten()
}

/// What there is to say beside the findings.
pub fn notes(summary: &Summary) -> Vec<String> {
    [spill_notes(summary).collect(), crate::devices::notes(summary), summary.notes.clone()].concat()
}

pub fn report(job: &Job) -> String {
    let summary = &job.summary;
    if let Some(answer) = &summary.fit {
        let mut message = Message { headline: job::headline(job), ..crate::fit::message(answer) };
        message.details.insert(0, ("job", job::command(summary)));
        return message.render("");
    }
    let on = |node: &Option<String>| node.as_ref().map(|node| format!(" (on {node})")).unwrap_or_default();
    let mut opening = opening(&job.focus().summary, |pool| pool.name == PoolId::Host || pool.peak_bytes > 0);
    opening.headline = job::headline(job);
    opening.details.insert(0, ("job", format!("{} (on {})", job::command(summary), job.nodes[job.focus].node)));
    opening.details.extend(job::other_runs(job));
    opening.details.extend(notes(summary).into_iter().map(|note| ("note", note)));
    let mut text = opening.render("");
    for cause in summary.causes.iter().take(MAX_CAUSES) {
        let mut message = message::cause(cause);
        message.headline += &on(&cause.node);
        text += &message.render("\n");
    }
    if summary.causes.len() > MAX_CAUSES {
        text += &format!("\n{} more causes are in --json\n", summary.causes.len() - MAX_CAUSES);
    }
    text.extend(job::advice(job).map(|advice| advice.render("\n")));
    if !summary.alerts.is_empty() {
        text += "\nalerts:\n";
    }
    for alert in &summary.alerts {
        let withdrawn =
            alert.withdrawn_at_s.map(|at| format!(" (withdrawn at {})", format_span(at))).unwrap_or_default();
        let headline = printable(&(message::alert_headline(alert, summary) + &on(&alert.node)));
        text += &format!("  at {}: {headline}{withdrawn}\n", format_span(alert.at_s));
    }
    text
}
