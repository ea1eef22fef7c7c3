//! A whole job in words: its nodes, its earlier attempts, and what to ask for next time.

use crate::message::Message;
use crate::outcome;
use memwarden_judge::PoolId;
use memwarden_judge::common::size::{format_request, format_size, format_span};
use memwarden_judge::common::text::shell_word;
use memwarden_judge::common::text::shortened;
use memwarden_judge::job::check;
use memwarden_judge::job::{Job, Node, Role};
use memwarden_judge::record::finding::{Alert, AlertKind};
use memwarden_judge::{Outcome, Summary};

/// Only this many nodes or attempts are named, and the rest are counted.
const MAX_NAMED: usize = 8;
/// Enough for a launcher, its script and the first options.
const MAX_COMMAND_CHARS: usize = 300;
/// Scattered ranks of a large job would otherwise fill the screen.
const MAX_RANGES_CHARS: usize = 200;

/// How the job ended, in a sentence.
pub fn headline(job: &Job) -> String {
    if let Some(answer) = &job.summary.fit {
        return format!("the rehearsal's answer: {}", crate::fit::headline(answer));
    }
    let own = outcome::headline(&job.focus().summary);
    let Some(first) = &job.first_failure else {
        let all_lost = job.nodes.iter().all(|node| node.role == Some(Role::LostPeer));
        let alike = job.nodes.iter().all(|node| node.outcome == job.summary.outcome);
        return match job.nodes.len() {
            _ if all_lost => format!("{own}, having lost contact with a peer; the first failure is not on record"),
            1 => own,
            count if alike => format!("{own} ({count} nodes)"),
            count => format!("on {}, one of {count} nodes, {own}", job.nodes[job.focus].node),
        };
    };
    let who = first.rank.map_or_else(|| first.node.clone(), |rank| format!("rank {rank} on {}", first.node));
    format!("{who} {}failed first: {own}", if first.certain { "" } else { "probably " })
}

pub fn command(summary: &Summary) -> String {
    let words: Vec<_> = summary.command.iter().map(|word| shell_word(word)).collect();
    shortened(&words.join(" "), MAX_COMMAND_CHARS)
}

/// `0-7, 12`.
pub fn ranges(numbers: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let ranges: Vec<_> = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(range).collect();
    shortened(&ranges.join(", "), MAX_RANGES_CHARS)
}

pub fn ranks(numbers: &[u32]) -> String {
    format!("{} {}", if numbers.len() == 1 { "rank" } else { "ranks" }, ranges(numbers))
}

pub fn outcome_name(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Completed => "completed",
        Outcome::Failed => "failed",
        Outcome::OomKilled => "out of memory",
        Outcome::Signalled => "ended by a signal",
        Outcome::Rescued => "saved and stopped",
        Outcome::Running => "running",
        Outcome::Unknown => "end not seen",
    }
}

pub fn role_name(role: Role) -> &'static str {
    match role {
        Role::First => "failed first",
        Role::LostPeer => "timed out or lost contact with a peer",
        Role::Followed => "ended with no error of its own recorded",
        Role::AlsoFailed => "also failed by itself",
    }
}

/// What became of the other nodes, and of earlier attempts.
pub fn other_runs(job: &Job) -> Vec<(&'static str, String)> {
    let mut details = Vec::new();
    let effect = if job.first_failure.is_some() { "effect" } else { "note" };
    for (label, role) in [(effect, Role::LostPeer), ("likely effect", Role::Followed), ("note", Role::AlsoFailed)] {
        let nodes: Vec<_> = job.nodes.iter().filter(|node| node.role == Some(role)).collect();
        if !nodes.is_empty() && job.nodes.len() > 1 {
            details.push((label, format!("{} {}", names(&nodes), role_name(role))));
        }
    }
    if !job.missing_ranks.is_empty() {
        let missing = ranks(&job.missing_ranks);
        details.push(("note", format!("no recording here shows {missing}; name every node's directory to merge them")));
    }
    let count = job.earlier_tries.len();
    for (index, earlier) in job.earlier_tries.iter().enumerate().skip(count.saturating_sub(MAX_NAMED)) {
        let summary = &earlier.run.summary;
        let cause = summary.causes.first().map(|cause| format!("; {}", cause.summary)).unwrap_or_default();
        let (number, ending) = (index + 1, outcome::headline(summary));
        details.push(("earlier", format!("try {number} of {}, on {}: {ending}{cause}", count + 1, earlier.node)));
    }
    details
}

fn names(nodes: &[&Node]) -> String {
    let mut list = nodes.iter().take(MAX_NAMED).map(|node| &*node.node).collect::<Vec<_>>().join(", ");
    if nodes.len() > MAX_NAMED {
        list += &format!(" and {} more", nodes.len() - MAX_NAMED);
    }
    let mut numbers: Vec<u32> = nodes.iter().flat_map(|node| &node.ranks).copied().collect();
    numbers.sort_unstable();
    if numbers.is_empty() { list } else { format!("{list} ({})", ranks(&numbers)) }
}

/// For a healthy job: the headroom that it had, and the memory to ask for.
pub fn advice(job: &Job) -> Option<Message> {
    let (request, peak) = (job.request_bytes.filter(|_| job.summary.fit.is_none())?, check::peak(job, &PoolId::Host)?);
    let host = job.summary.pool(&PoolId::Host)?;
    let each = if job.nodes.len() > 1 { " a node" } else { "" };
    let basis = match peak.estimated {
        true => format!("about {}, not counting other programs", format_size(peak.bytes)),
        false => format_size(peak.bytes),
    };
    let spare = host.limit_bytes.saturating_sub(host.peak_bytes);
    let share = 100.0 * spare as f64 / host.limit_bytes.max(1) as f64;
    let headroom = match job.summary.has_spilled() && spare == 0 {
        true => format!("it fitted in {} only by spilling", format_size(host.limit_bytes)),
        false => format!("headroom at the peak was {}, {share:.0}% of the limit", format_size(spare)),
    };
    let headline = format!("next time, ask for {}{each}", format_size(request));
    Some(
        Message::new(headline)
            .with("note", format!("that is the job's peak ({basis}) and a fifth more, rounded up"))
            .with("note", headroom)
            .with("Slurm", format!("--mem={}", format_request(request)))
            .with("Kubernetes", format!("memory: {}i", format_request(request))),
    )
}

/// Seconds left by a pool's standing forecast, as of the latest event.
pub fn time_left(summary: &Summary, pool: &PoolId) -> Option<f64> {
    let standing = |it: &&Alert| it.kind == AlertKind::Forecast && it.pool == *pool && it.withdrawn_at_s.is_none();
    let alert = summary.alerts.iter().rfind(standing)?;
    Some((alert.at_s + alert.eta_s? - summary.duration_s).max(0.0))
}

/// `at 41 s`, for a list of things in order.
pub fn at(seconds: f64) -> String {
    format!("at {}", format_span(seconds))
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranks_are_given_as_ranges() {
        assert_eq!(super::ranks(&[0, 1, 2, 5, 8, 9]), "ranks 0-2, 5, 8-9");
        assert_eq!(super::ranks(&[3]), "rank 3");
    }
}
