//! One screen of the live view, as lines that fit it.

use crate::event_log::event_log;
use crate::job::{self, time_left};
use crate::message::{self, pool_name};
use memwarden_judge::Outcome;
use memwarden_judge::PoolId;
use memwarden_judge::common::size::{format_count, format_size, format_span};
use memwarden_judge::common::text::printable;
use memwarden_judge::job::{Job, Role, Run};
use memwarden_judge::summary::Pool;
use unicode_width::UnicodeWidthChar;

const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The pace is taken over this last part of the run, so that start-up doesn't count.
const PACE_WINDOW_SHARE: f64 = 0.2;
/// A pool this full has little room for a spike, forecast or not.
const WARNING_SHARE: f64 = 0.9;

/// Emphasis only: every line says the same without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Strong,
    Faint,
    Chart,
    Warning,
    Danger,
}

pub type Line = (Tone, String);

struct Screen {
    lines: Vec<Line>,
    width: usize,
}

impl Screen {
    /// Adds a line, cut to fit.
    fn row(&mut self, tone: Tone, text: &str) {
        let text = printable(text);
        let fits = fitting(&text, self.width) == text.len();
        let cut = if fits { text } else { format!("{}…", &text[..fitting(&text, self.width - 1)]) };
        self.lines.push((tone, cut));
    }

    /// Adds a sentence, wrapped at spaces.
    fn wrapped(&mut self, tone: Tone, text: &str) {
        let text = printable(text);
        let (mut rest, mut indent) = (text.as_str(), "");
        while !rest.is_empty() {
            let most = fitting(rest, self.width - indent.len());
            let space = rest[..most].rfind(' ').filter(|&at| at > most / 2 && most < rest.len());
            let (line, after) = rest.split_at(space.unwrap_or(most));
            self.lines.push((tone, format!("{indent}{line}")));
            (rest, indent) = (after.trim_start(), "    ");
        }
    }

    fn gap(&mut self) {
        self.lines.push((Tone::Plain, String::new()));
    }
}

/// How many bytes of `text` fit in so many columns.
fn fitting(text: &str, columns: usize) -> usize {
    let mut used = 0;
    let mut overflows = |c: char| {
        used += c.width().unwrap_or(0);
        used > columns
    };
    text.char_indices().find(|&(_, c)| overflows(c)).map_or(text.len(), |(at, _)| at)
}

/// The most urgent comes first. There may be more lines than `height`, which sizes only the chart.
pub fn screen(job: &Job, width: usize, height: usize) -> Vec<Line> {
    let mut screen = Screen { lines: Vec::new(), width: width.max(8) };
    let run = job.focus();
    let bad = matches!(job.summary.outcome, Outcome::OomKilled | Outcome::Failed);
    screen.wrapped(if bad { Tone::Danger } else { Tone::Strong }, &job::headline(job));
    screen.row(Tone::Faint, &format!("{} on {}", job::command(&run.summary), job.nodes[job.focus].node));
    let pace_from_s = (1.0 - PACE_WINDOW_SHARE) * run.summary.duration_s;
    if let Some(rate) = run.summary.pace.rate(pace_from_s, run.summary.duration_s) {
        let word = run.summary.step_word();
        let pace = match rate {
            1.0.. => {
                format!("{} {word}{} a second", format_count(rate as u64), if word == "step" { "s" } else { "es" })
            }
            _ => format!("a {word} every {}", format_span(1.0 / rate)),
        };
        let left = run.summary.pace.time_to_finish(pace_from_s, run.summary.duration_s);
        let left = left.filter(|_| run.summary.outcome == Outcome::Running);
        screen.row(Tone::Faint, &(pace + &left.map(|it| format!(", {} to go", format_span(it))).unwrap_or_default()));
    }
    screen.gap();
    for pool in run.summary.pools.iter().filter(|pool| pool.name == PoolId::Host || pool.peak_bytes > 0) {
        gauge(&mut screen, run, pool);
    }
    if height >= 20 {
        chart(&mut screen, run, (height / 6).min(8));
    }
    for message in job.summary.causes.iter().take(3).map(message::cause).chain(job::advice(job)) {
        screen.gap();
        screen.wrapped(Tone::Warning, &message.headline);
        message.details.iter().for_each(|(label, detail)| screen.wrapped(Tone::Plain, &format!("  {label}: {detail}")));
    }
    nodes(&mut screen, job);
    processes(&mut screen, run);
    screen.gap();
    for event in event_log(run).iter().rev().take(20) {
        screen.wrapped(Tone::Plain, &format!("{}: {}", job::at(event.t), event.text));
    }
    job.summary.notes.iter().for_each(|note| screen.wrapped(Tone::Faint, &format!("note: {note}")));
    screen.lines
}

fn gauge(screen: &mut Screen, run: &Run, pool: &Pool) {
    let running = run.summary.outcome == Outcome::Running;
    let used = if running { pool.used_bytes().unwrap_or(0) } else { pool.peak_bytes };
    let share = used as f64 / pool.limit_bytes.max(1) as f64;
    let when = if running { "" } else { "peak " };
    let figures = format!("{when}{} of {} {:3.0}%", format_size(used), format_size(pool.limit_bytes), 100.0 * share);
    let cells = screen.width.saturating_sub(40).min(50);
    let full = ((share * cells as f64).round() as usize).min(cells);
    let bar = if cells < 8 { String::new() } else { format!("{}{} ", "█".repeat(full), "░".repeat(cells - full)) };
    let left = time_left(&run.summary, &pool.name).filter(|_| running);
    let tone = if left.is_some() || share >= WARNING_SHARE { Tone::Warning } else { Tone::Plain };
    screen.wrapped(tone, &format!("{:<7} {bar}{figures}", pool.name));
    match left {
        Some(1.0..) => {
            screen.wrapped(Tone::Danger, &format!("  time left: about {}", format_span(left.unwrap_or(0.0))))
        }
        Some(_) => screen.wrapped(Tone::Danger, "  time left: none, according to the forecast"),
        None => {}
    }
}

fn chart(screen: &mut Screen, Run { summary, timeline }: &Run, rows: usize) {
    let troubled = summary.alerts.iter().rfind(|alert| alert.withdrawn_at_s.is_none());
    let name = troubled.map_or(&PoolId::Host, |alert| &alert.pool);
    let Some((pool, history)) = summary.pool(name).zip(timeline.pools.get(name)) else { return };
    let mut columns = vec![None; screen.width];
    for (t, level) in history.levels.points() {
        let column = ((t / summary.duration_s * screen.width as f64) as usize).min(screen.width - 1);
        columns[column] = columns[column].max(Some(level.peak));
    }
    let far = pool.peak_bytes < pool.limit_bytes / 3;
    let top = if far { pool.peak_bytes } else { pool.limit_bytes.max(pool.peak_bytes) }.max(1);
    screen.gap();
    let span = format_span(summary.duration_s);
    screen.row(Tone::Faint, &format!("{} over {span}, 0 to {}", pool_name(name), format_size(top)));
    for row in (0..rows).rev() {
        let cells = columns.iter().scan(0, |held, column| {
            *held = column.unwrap_or(*held);
            let eighths = (*held as f64 / top as f64 * (8 * rows) as f64).ceil() as usize;
            Some(EIGHTHS[eighths.saturating_sub(8 * row).min(8)])
        });
        screen.row(Tone::Chart, &cells.collect::<String>());
    }
}

fn nodes(screen: &mut Screen, job: &Job) {
    let other_runs = job::other_runs(job);
    if job.nodes.len() > 1 || !other_runs.is_empty() {
        screen.gap();
    }
    other_runs.iter().for_each(|(label, detail)| screen.wrapped(Tone::Plain, &format!("{label}: {detail}")));
    for node in job.nodes.iter().filter(|_| job.nodes.len() > 1) {
        let peak = node.run.summary.pool(&PoolId::Host).map_or(0, |pool| pool.peak_bytes);
        let state = node.role.map_or(job::outcome_name(node.outcome), job::role_name);
        let tone = if node.role == Some(Role::First) { Tone::Danger } else { Tone::Plain };
        screen.row(tone, &format!("{:>9} peak  {}: {state}", format_size(peak), node.node));
    }
}

fn processes(screen: &mut Screen, Run { summary, timeline }: &Run) {
    let running = summary.outcome == Outcome::Running;
    let mut sizes: Vec<(u32, u64)> = match running {
        true => timeline.latest_snapshot.processes.iter().map(|process| (process.0, process.1)).collect(),
        false => timeline.process_peaks.iter().map(|(&pid, &bytes)| (pid, bytes)).collect(),
    };
    sizes.sort_by_key(|size| std::cmp::Reverse(size.1));
    screen.gap();
    screen.row(Tone::Strong, if running { "  private  process" } else { "     peak  process" });
    for (pid, bytes) in sizes.into_iter().take(64) {
        let name = summary.processes.get(&pid).map_or_else(|| format!("pid {pid}"), |info| info.label());
        screen.row(Tone::Plain, &format!("{:>9}  {name}", format_size(bytes)));
    }
}
