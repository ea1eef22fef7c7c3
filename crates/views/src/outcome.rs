//! How one run ended, in words.

use memwarden_judge::common::size::{format_count, format_size, format_span};
use memwarden_judge::record::evidence::CrashKind;
use memwarden_judge::record::rescue::Rescue;
use memwarden_judge::summary::shortage::Lack;
use memwarden_judge::{Outcome, Summary};

pub fn who(summary: &Summary, pid: Option<u32>) -> String {
    let known = pid.and_then(|pid| summary.processes.get(&pid));
    known.map_or_else(|| "one of the job's processes".to_owned(), |info| info.label())
}

/// `train.py (pid 41) ran out of memory on cuda:0`.
pub fn ran_out(summary: &Summary, pid: u32, lack: &Lack) -> String {
    let what = match lack {
        Lack::Device(pool) => &format!("memory on {pool}"),
        Lack::Host(CrashKind::AllocationRefused) => "host memory",
        Lack::Host(CrashKind::SharedMemoryFull) => "shared memory",
        Lack::Host(CrashKind::TooManySharedTensors | CrashKind::TooManyOpenFiles) => "file descriptors",
    };
    format!("{} ran out of {what}", who(summary, Some(pid)))
}

/// How the job ended, in a sentence.
pub fn headline(summary: &Summary) -> String {
    let total = summary.total_steps.map(|total| format!(" of {}", format_count(total))).unwrap_or_default();
    let step = summary.steps.map(|step| format!(", at {} {}{total}", summary.step_word(), format_count(step)));
    let since = if summary.attached { " of watching" } else { "" };
    let after = format!("after {}{since}{}", format_span(summary.duration_s), step.unwrap_or_default());
    let end = summary.end.unwrap_or_default();
    let status = summary.exit_code.unwrap_or_default();
    let victim = who(summary, summary.last_kill.and_then(|(_, pid)| pid));
    let shortage = summary.shortage.as_ref().map(|it| ran_out(summary, it.pid, &it.lack));
    let (any_killed, killed) = (summary.last_kill.is_some(), format!("the kernel killed {victim} for lack of memory"));
    match summary.outcome {
        Outcome::Completed if any_killed => format!("{killed}; the command still exited with 0 {after}"),
        Outcome::Completed => format!("the job completed {after}"),
        Outcome::Failed if end.aborted => {
            let why = shortage.as_deref().unwrap_or("it raised an exception, or its process ended early");
            format!("training failed {after}: {why}")
        }
        Outcome::Failed => match shortage {
            Some(shortage) => format!("{shortage}; the job failed with status {status} {after}"),
            None => format!("the job failed with status {status} {after}"),
        },
        Outcome::OomKilled if end.signal.is_some() || summary.exit_code.is_none() => {
            format!("the kernel killed the job for lack of memory {after}")
        }
        Outcome::OomKilled => {
            format!("{killed}; the job exited with status {status} {after}")
        }
        Outcome::Signalled => {
            format!(
                "the job was ended by signal {} {after}; {}",
                end.signal.unwrap_or_default(),
                if any_killed { &killed } else { shortage.as_deref().unwrap_or("no out-of-memory kill was seen") }
            )
        }
        Outcome::Rescued => format!("the job was saved and stopped {after}"),
        Outcome::Running => format!("the job is still running {after}"),
        Outcome::Unknown if summary.detached => format!("the job was left running {after}"),
        Outcome::Unknown if summary.end.is_some() => {
            format!("the job ended {after}; its status can't be seen from outside")
        }
        Outcome::Unknown => format!("the recording stops {after}, so how the job ended is not known"),
    }
}

/// For a job that was asked to save, and was killed first.
pub fn missed_save(summary: &Summary) -> Option<String> {
    let mut asked_or_settled = summary.rescue.iter().rev().filter(|it| !matches!(it.what, Rescue::Relieved { .. }));
    let was_asked = asked_or_settled.next().is_some_and(|it| matches!(it.what, Rescue::Asked { .. }));
    let why = "saves are made between steps, and between the batches of a trainer's evaluation";
    (was_asked && summary.outcome == Outcome::OomKilled).then(|| format!("it was killed before it could save: {why}"))
}

/// What a recording with no end suggests, marked as a guess.
pub fn inference(summary: &Summary) -> Option<String> {
    let pool = summary.stopped_near_limit()?;
    let known =
        format!("use was last seen at {} of {}", format_size(pool.used_bytes()?), format_size(pool.limit_bytes));
    Some(match pool.kills_as_group {
        true => format!(
            "{known}, in a cgroup whose processes are all killed together; inferred, not seen: the kernel killed the \
             job, and memwarden with it"
        ),
        false => {
            format!("{known}; inferred, not seen: memwarden was killed along with the job, perhaps for lack of memory")
        }
    })
}
