//! The report as one self-contained page. Everything except the large charts works without JavaScript.

mod bill;
mod charts;
mod profile;
mod tiles;

use crate::event_log::{LogEntry, event_log};
use crate::job::{self, outcome_name};
use crate::message;
use crate::{fit, outcome, rescue, text};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use memwarden_judge::Outcome;
use memwarden_judge::PoolId;
use memwarden_judge::common::size::{format_count, format_size, format_span};
use memwarden_judge::common::text::printable;
use memwarden_judge::job::{Job, Run};
use memwarden_judge::record::answer::{Answer, Verdict};
use memwarden_judge::record::finding::Cause;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
const MAX_CAUSES: usize = 8;
const MAX_EVENTS: usize = 400;
const MAX_PROCESSES: usize = 100;
const MAX_NOTES: usize = 100;

pub fn page(job: &Job) -> String {
    let (summary, run) = (&job.summary, job.focus());
    let headline = sentence(&job::headline(job));
    let verdict = summary.fit.as_ref().map(|answer| answer.verdict);
    let tone = match summary.outcome {
        _ if verdict == Some(Verdict::DoesNotFit) => "bad",
        _ if verdict == Some(Verdict::Unknown) => "open",
        Outcome::Completed => "good",
        Outcome::OomKilled | Outcome::Failed => "bad",
        _ => "open",
    };
    let mut events = event_log(run);
    let left_out = events.len().saturating_sub(MAX_EVENTS);
    events.drain(events.len().min(MAX_EVENTS / 2)..events.len().min(MAX_EVENTS / 2) + left_out);
    let charts = charts::charts(run);
    let place = (job.nodes.len() > 1).then(|| format!(" on {}", printable(&job.nodes[job.focus].node)));
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "memwarden: " (headline) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    p.brand { b { "memwarden" } span.badge.(tone) { (verdict.map_or(outcome_name(summary.outcome), |_| "rehearsal")) } }
                    h1 { (headline) }
                    p.faint { code { (printable(&job::command(summary))) } " on " (printable(&summary.node)) }
                    @if let Some(totals) = rescue::totals(summary) { p { (sentence(&totals)) "." } }
                    @for guess in outcome::inference(&run.summary).iter() { p { (sentence(guess)) "." } }
                    @for (label, detail) in job::other_runs(job) { p { b { (sentence(label)) ": " } (printable(&detail)) } }
                }
                main {
                    @if let Some(answer) = &summary.fit { (rehearsal(answer)) }
                    @for it in summary.causes.iter().take(MAX_CAUSES) { (cause(it)) (bill_at_error(job, it)) }
                    (advice(job))
                    (figures(job))
                    @for chart in &charts {
                        section.chart { div.bar { h2 { (heading(&chart.title)) @if let Some(it) = &place { (it) } } } }
                    }
                    noscript { p { "The charts need JavaScript." } }
                    (event_list(&events, left_out, run))
                    (tiles::nodes(job))
                    (tiles::by_rank(job))
                    (tables(job))
                    (notes(job))
                }
                footer.faint {
                    "memwarden " (env!("CARGO_PKG_VERSION"))
                    ". Host memory counts only what the kernel can't reclaim, so it leaves out the file cache."
                }
                script #data type="application/json" { (PreEscaped(data(run, &charts, &events))) }
                script { (PreEscaped(concat!(include_str!("scales.js"), include_str!("chart.js")))) }
            }
        }
    };
    markup.into_string()
}

/// The page within another, such as a notebook, which it can neither restyle nor reach.
pub fn framed(job: &Job) -> String {
    let style = "width: 100%; height: 46rem; border: 0";
    html! { iframe title="memwarden report" sandbox="allow-scripts" style=(style) srcdoc=(page(job)) {} }.into_string()
}

fn data(run: &Run, charts: &[charts::Chart], events: &[LogEntry]) -> String {
    let steps: Vec<_> = run.timeline.steps.points().iter().map(|(t, step)| (charts::rounded(*t), step.0)).collect();
    let data = serde_json::json!({
        "duration": run.summary.duration_s,
        "running": run.summary.outcome == Outcome::Running,
        "stepWord": run.summary.step_word(),
        "firstStep": run.timeline.first_step_s,
        "steps": steps,
        "events": events,
        "charts": charts,
    });
    // Only `<` can end a script element, or change how the rest of it is read.
    data.to_string().replace('<', "\\u003c")
}

/// Capitalises our own opening words, and leaves a name as it is spelled.
fn sentence(text: &str) -> String {
    let text = printable(text);
    let ours = [
        "the ",
        "rank ",
        "on ",
        "use ",
        "next ",
        "that ",
        "headroom ",
        "note",
        "effect",
        "likely ",
        "earlier",
        "rescue ",
    ];
    match ours.iter().any(|word| text.starts_with(word)) {
        true => text[..1].to_uppercase() + &text[1..],
        false => text,
    }
}

fn heading(title: &str) -> String {
    title.strip_prefix("host ").map_or_else(|| title.to_owned(), |rest| format!("Host {rest}"))
}

/// Text whose `quoted` parts are code.
fn prose(text: &str) -> Markup {
    let text = printable(text);
    let paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @if paired {
            @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } }
        } @else { (text) }
    }
}

fn cause(cause: &Cause) -> Markup {
    html! {
        section.card.cause {
            h2 {
                "Cause: " (cause.kind.name().replace('_', " "))
                @if let Some(node) = &cause.node { span.faint { " on " (printable(node)) } }
            }
            p { (prose(&cause.summary)) }
            @if let (Some(file), Some(line)) = (&cause.file, cause.line) {
                figure {
                    figcaption title=(printable(file)) {
                        (printable(&crate::message::place(cause).unwrap_or_default()))
                        @if let Some(function) = &cause.calling { ", calling " (printable(function)) }
                    }
                    @if let Some(source) = &cause.source { pre { span.faint { (line) "  " } (printable(source)) } }
                }
            }
            @for (label, detail) in crate::message::circumstances(cause) { p { span.faint { (label) ": " } (prose(&detail)) } }
            p { b { "Fix: " } (prose(&cause.fix)) }
            @if let Some(bytes) = cause.frees_bytes { p.faint { "That frees about " (format_size(bytes)) "." } }
        }
    }
}

fn bill_at_error(job: &Job, cause: &Cause) -> Markup {
    // A fraction limits one process, and the bill is of the whole device.
    let pool = job.summary.pool(&cause.pool).filter(|pool| !pool.limit_source.contains("fraction"));
    let title = match &cause.pool {
        PoolId::Host => "What held host memory at the kill".to_owned(),
        device => format!("What held {device} at the error"),
    };
    html! { @if let Some(it) = &cause.bill { (bill::bill(&title, it, pool.map(|pool| pool.limit_bytes))) } }
}

fn rehearsal(answer: &Answer) -> Markup {
    let details = fit::message(answer).details;
    html! {
        @if let Some(need) = answer.tightest().filter(|need| !need.bill.0.is_empty()) {
            (bill::bill(&fit::need(need), &need.bill, need.limit_bytes))
        }
        @for it in &answer.causes { (cause(it)) }
        @if let Some((it, need)) = answer.profile.as_ref().zip(answer.tightest()) { (profile::profile(it, need)) }
        section.card {
            @for (label, text) in details.iter().filter(|it| !["bill", "waste", "largest"].contains(&it.0)) { p { b { (label) ": " } (prose(text)) } }
            p.faint { "The charts below are of the rehearsal itself, which leaves large tensors on the host unfilled." }
        }
    }
}

fn advice(job: &Job) -> Markup {
    html! {
        @if let Some(advice) = job::advice(job) {
            @let (notes, settings): (Vec<_>, Vec<_>) = advice.details.iter().partition(|detail| detail.0 == "note");
            section.card.advice {
                h2 { (sentence(&advice.headline)) }
                p { @for (_, note) in notes { (sentence(note)) ". " } }
                p.settings { @for (tool, setting) in settings { span { b { (tool) } " " code { (setting) } } } }
            }
        }
    }
}

fn figures(job: &Job) -> Markup {
    let own = &job.focus().summary;
    let name = own.causes.first().map_or(&PoolId::Host, |cause| &cause.pool);
    let mut figures = Vec::new();
    if let Some(pool) = own.pool(name).or(own.pool(&PoolId::Host)) {
        let about = format!("{} peak, of {}", pool.name, format_size(pool.limit_bytes));
        figures.push((format_size(pool.peak_bytes), about));
    }
    figures.push((format_span(own.duration_s), "watched".to_owned()));
    let total = own.total_steps.map(|total| format!(", of {}", format_count(total))).unwrap_or_default();
    figures.extend(own.steps.map(|step| (format_count(step), format!("last {}{total}", own.step_word()))));
    if let Some(alert) = own.alerts.iter().rfind(|it| it.withdrawn_at_s.is_none() && it.eta_s.is_some()) {
        let growth = message::growth(alert, own).unwrap_or_default();
        let (figure, about) = growth.match_indices(' ').nth(1).map_or((&*growth, ""), |(at, _)| growth.split_at(at));
        figures.push((format!("+{figure}"), about.to_owned()));
    }
    html! { ul.figures { @for (figure, about) in figures { li { b { (figure) } span { (printable(&about)) } } } } }
}

fn event_list(events: &[LogEntry], left_out: usize, run: &Run) -> Markup {
    html! {
        @if !events.is_empty() {
            section {
                h2 { "What happened" }
                @if left_out > 0 { p.faint { (left_out) " events in the middle are left out; " code { "--json" } " has every alert." } }
                ol.story {
                    @for event in events {
                        li {
                            time {
                                (format_span(event.t))
                                @if let Some(step) = event.step {
                                    ", " (run.summary.step_word()) " " (format_count(step))
                                }
                            }
                            b { (event.kind) }
                            span { (event.text) }
                        }
                    }
                }
            }
        }
    }
}

fn tables(job: &Job) -> Markup {
    let Run { summary, timeline } = job.focus();
    let mut processes: Vec<_> = timeline.process_peaks.iter().collect();
    processes.sort_by_key(|process| std::cmp::Reverse(process.1));
    html! {
        section {
            h2 { "Pools" @if job.nodes.len() > 1 { ", each on its fullest node" } }
            table {
                tr { th { "Pool" } th.number { "Peak" } th.number { "Limit" } th.number { "Headroom" } th.aside { "Limit from" } }
                @for pool in job.summary.pools.iter().take(MAX_PROCESSES) {
                    tr {
                        td.name { (printable(&pool.name.to_string())) }
                        td.number { (format_size(pool.peak_bytes)) }
                        td.number { (format_size(pool.limit_bytes)) }
                        td.number { (format_size(pool.limit_bytes.saturating_sub(pool.peak_bytes))) }
                        td.aside {
                            (printable(&pool.limit_source))
                            @if pool.swap_bytes > 0 {
                                "; " (format_size(pool.swap_bytes)) " of swap is available beyond the limit"
                            }
                        }
                    }
                }
            }
        }
        section {
            details open[processes.len() <= 10] {
                summary { h2 { "Processes" } @if processes.len() > MAX_PROCESSES { " (the largest " (MAX_PROCESSES) ")" } }
                @if summary.processes.values().any(|info| info.forked) {
                    p.faint { "Pages that a fork shares with its parent, or has copied from it, are not counted as its own." }
                }
                table {
                    tr { th { "Process" } th.number { "Private peak" } }
                    @for (pid, &bytes) in processes.into_iter().take(MAX_PROCESSES) {
                        @let name = summary.processes.get(pid).map_or_else(|| format!("pid {pid}"), |info| info.label());
                        tr { td { (printable(&name)) } td.number { (format_size(bytes)) } }
                    }
                }
            }
        }
    }
}

fn notes(job: &Job) -> Markup {
    let notes = text::notes(&job.summary);
    html! {
        @if !notes.is_empty() {
            section { h2 { "Notes" } ul { @for note in notes.iter().take(MAX_NOTES) { li { (prose(note)) } } } }
        }
    }
}
