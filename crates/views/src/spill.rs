//! Spilling, in words.

use crate::message::Message;
use memwarden_judge::common::size::format_size;
use memwarden_judge::record::event::{SpillEvent, StepCost};
use memwarden_judge::summary::spill_hint::would_have_helped;
use memwarden_judge::{PoolId, Summary};

/// Step times vary by this share even without spilling.
const NOISE: f64 = 0.05;

fn step_time(seconds: f64) -> String {
    if seconds < 1.0 {
        format!("{:.*} ms", usize::from(seconds < 0.01), 1000.0 * seconds)
    } else {
        format!("{seconds:.1} s")
    }
}

fn cost(cost: StepCost, summary: &Summary) -> String {
    let change = match cost.since_s / cost.before_s {
        ratio if ratio >= 2.0 => format!("{ratio:.1} times as long"),
        ratio if ratio > 1.0 + NOISE => format!("{:.0}% longer", 100.0 * (ratio - 1.0)),
        _ => "no slower".to_owned(),
    };
    let (word, since, before) = (summary.step_word(), step_time(cost.since_s), step_time(cost.before_s));
    format!("a {word} has taken {since} since spilling began, and {before} before: {change}")
}

pub fn headline(event: &SpillEvent, summary: &Summary) -> Option<String> {
    match event {
        SpillEvent::Began { bytes } => {
            let directory = &summary.spill.as_ref()?.directory;
            Some(format!(
                "host memory is near its limit, so new memory goes to disk: {} in {directory}",
                format_size(*bytes)
            ))
        }
        SpillEvent::Grew { bytes: 0, .. } => Some("what was spilled has been freed".to_owned()),
        SpillEvent::Grew { bytes, .. } => Some(format!("{} is spilled", format_size(*bytes))),
        SpillEvent::Device { pool, bytes, .. } => {
            Some(format!("{pool} is full, so new memory comes from the host: up to {} so far", format_size(*bytes)))
        }
        SpillEvent::Ready { .. } | SpillEvent::Unavailable { .. } => None,
    }
}

pub fn message(event: &SpillEvent, summary: &Summary) -> Option<Message> {
    let message = Message::new(format!("spill: {}", headline(event, summary)?));
    Some(match event {
        SpillEvent::Grew { cost: Some(measured), .. } | SpillEvent::Device { cost: Some(measured), .. } => {
            message.with("note", cost(*measured, summary))
        }
        SpillEvent::Grew { .. } => message,
        SpillEvent::Device { .. } => {
            message.with("note", "the job goes on, much slower while it uses that memory".into())
        }
        _ => {
            let room = format_size(summary.spill.as_ref()?.room_bytes);
            message.with(
                "note",
                format!("there is room for {room}; the job goes on, slower if it keeps using that memory"),
            )
        }
    })
}

/// For the verdict and the report.
pub fn totals(summary: &Summary) -> Option<String> {
    let spill = summary.spill.as_ref()?;
    let (peak, room) = (format_size(spill.peak_bytes), format_size(spill.room_bytes));
    let to_disk = format!("up to {peak} was spilled to {}, which had room for {room}", spill.directory);
    let from_device = spill.device_peak_bytes.iter().max_by_key(|(_, bytes)| **bytes);
    let from_device = from_device.map(|(pool, bytes)| {
        let others = match spill.device_peak_bytes.len() - 1 {
            0 => String::new(),
            count => format!(", and up to as much from {count} more"),
        };
        format!("up to {} was spilled from {pool} to the host{others}", format_size(*bytes))
    });
    let amounts: Vec<_> = [(spill.peak_bytes > 0).then_some(to_disk), from_device].into_iter().flatten().collect();
    let cost = spill.step_time.map(|measured| format!("; {}", cost(measured, summary))).unwrap_or_default();
    (!amounts.is_empty()).then(|| amounts.join("; ") + &cost)
}

pub fn hint(summary: &Summary) -> Option<String> {
    let source = &summary.pool(&PoolId::Host)?.limit_source;
    let text = "`memwarden run --spill` would probably have kept it going, by moving memory to a local disk";
    // Ray's monitor and a declared limit are not the kernel's.
    (would_have_helped(summary) && (source.starts_with("cgroup") || source == "machine")).then(|| text.to_owned())
}
