//! What is done for the spill at each reading of the host.

use super::control::{Refusal, reserve_bytes};
use super::copied::CopiedPages;
use super::setup::Spill;
use super::{directory, programs};
use memwarden_judge::Fact;
use memwarden_judge::common::size::format_size;
use memwarden_sensors::{Host, Process, Reading, TreeUsage};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// Free space changes all the time, so the room is reported again only when it changes by this share.
const ROOM_CHANGE: f64 = 0.05;
const ROOM_INTERVAL_S: f64 = 1.0;
/// Counting shared tensors may take one part in this many of the time.
const COUNT_PARTS: f64 = 50.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Spilled {
    pub bytes: u64,
    /// The part of that which is shared tensors.
    pub shared_bytes: u64,
    /// The most since the last reading.
    pub peak_bytes: u64,
    /// The most that can be spilled in all.
    pub room_bytes: u64,
    /// The use from which new memory spills.
    pub mark_bytes: u64,
}

pub struct Follower {
    spill: Arc<Spill>,
    /// When the room was last worked out, and the value that was reported.
    room: Option<(f64, u64)>,
    limit_source: Arc<str>,
    next_count: f64,
    copied: CopiedPages,
    /// The last process that was asked whether it has the library.
    checked: Option<u32>,
}

pub fn steadied(told: u64, now: u64) -> u64 {
    if (told.abs_diff(now) as f64) < ROOM_CHANGE * now as f64 { told } else { now }
}

fn has_ended(pid: u32) -> bool {
    Process(pid).stat().is_none_or(|stat| stat.ended)
}

impl Follower {
    pub fn new(spill: Arc<Spill>) -> Self {
        Self {
            spill,
            room: None,
            limit_source: "".into(),
            next_count: 0.0,
            copied: CopiedPages::default(),
            checked: None,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.spill.control.held_bytes().saturating_sub(self.copied.uncounted_bytes)
    }

    /// `kernels` is the kernel's reading. Under a declared limit there is also the job's own.
    pub fn follow(
        &mut self,
        t: f64,
        (host, kernels, declared): (&Host, &Reading, Option<&Reading>),
        job: &TreeUsage,
        facts: &mut Vec<Fact>,
    ) -> Spilled {
        let (control, reading) = (self.spill.control, declared.unwrap_or(kernels));
        if let Some(file) = (self.limit_source != kernels.limit_source).then(|| host.usage_file()).flatten() {
            control.set_usage_file(file.as_os_str().as_bytes());
            self.limit_source = kernels.limit_source.clone();
        }
        self.spill.set_limit(reading, declared.map(|it| kernels.used_bytes.saturating_sub(it.used_bytes)));
        control.release_where(|pid| !job.pids.contains(&pid) && has_ended(pid));
        self.count_shared(t, &job.pids);
        let newly_copied = self.copied.follow(t, &self.spill, kernels.used_bytes + kernels.swap_used_bytes);

        let (room_bytes, mark_bytes) = (self.room(t), reading.limit_bytes - reserve_bytes(reading.limit_bytes));
        facts.extend(control.take_refusal().map(|refusal| Fact::Note(self.explain(refusal))));
        let bytes = self.bytes();
        if bytes > 0 && declared.is_some() {
            let source = &reading.limit_source;
            facts.push(Fact::Note(format!(
                "the kernel does not enforce this limit ({source}), so spilled pages stay in RAM until the kernel \
                 needs the room; a scheduler that polls resident size will count them"
            )));
        }
        let largest =
            job.largest.filter(|pid| reading.used_bytes > mark_bytes && self.checked.replace(*pid) != Some(*pid));
        if let Some(pid) = largest.filter(|pid| programs::has_loaded(*pid, &self.spill.library) == Some(false)) {
            facts.push(Fact::Note(format!(
                "the job's largest process (pid {pid}) can't spill: it is statically linked or set-user-ID, or was \
                 started without LD_PRELOAD"
            )));
        }
        let (shared_bytes, peak_bytes) = (control.shared_bytes.load(Relaxed), control.peak_bytes.swap(0, Relaxed));
        Spilled {
            bytes,
            shared_bytes,
            peak_bytes: peak_bytes.saturating_sub(newly_copied).max(bytes),
            room_bytes,
            mark_bytes,
        }
    }

    fn room(&mut self, t: f64) -> u64 {
        if let Some((_, room)) = self.room.filter(|(at, _)| t - at < ROOM_INTERVAL_S) {
            return room;
        }
        let control = self.spill.control;
        // The space of a process that has ended since the last scan is free again, and must not count twice.
        control.release_where(has_ended);
        let spare = directory::free_bytes(&self.spill.directory).saturating_sub(control.keep_free_bytes.load(Relaxed));
        let mut now = spare.saturating_add(control.disk_bytes()).min(control.max_bytes.load(Relaxed));
        // That sum counts a sparse file's unwritten part twice: as free space, and as the spill's.
        if control.has_sparse_files.load(Relaxed) != 0 {
            now = now.min(control.first_room_bytes.load(Relaxed));
        }
        self.room.insert((t, steadied(self.room.map_or(0, |(_, told)| told), now))).1
    }

    /// A shared tensor lasts as long as any process has its descriptor.
    fn count_shared(&mut self, t: f64, pids: &BTreeSet<u32>) {
        let (counted, started) = (&self.spill.control.shared_bytes, Instant::now());
        let before = counted.load(Relaxed);
        if before == 0 || t < self.next_count {
            return;
        }
        let descriptors = pids.iter().filter_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")).ok()).flatten();
        let ours = descriptors
            .flatten()
            .map(|it| it.path())
            .filter(|it| it.read_link().is_ok_and(|file| self.spill.may_own(&file)));
        // The job's own temporary files look the same, but for their mode.
        let files =
            ours.filter_map(|it| it.metadata().ok()).filter(|it| it.mode() & 0o777 == super::control::FILE_MODE);
        let now: u64 = files.map(|it| (it.ino(), it.len())).collect::<BTreeMap<_, _>>().values().sum();
        let _ = counted.fetch_update(Relaxed, Relaxed, |since| Some(since.saturating_sub(before).saturating_add(now)));
        self.next_count = t + COUNT_PARTS * started.elapsed().as_secs_f64();
    }

    fn explain(&self, refusal: Refusal) -> String {
        let (control, directory) = (self.spill.control, self.spill.directory.display());
        let of_device = |why: &str| format!("some device memory could not spill, as {why}");
        let why = match refusal {
            Refusal::HostFull => return of_device("the host has no room for it"),
            Refusal::NotPinned => {
                return of_device(&format!("CUDA would not pin host memory (error {})", control.errno.load(Relaxed)));
            }
            Refusal::MaxReached => {
                format!("it would pass --spill-max ({})", format_size(control.max_bytes.load(Relaxed)))
            }
            Refusal::DiskFull => format!(
                "the disk of {directory} is too full ({} is kept free for the job's own files)",
                format_size(control.keep_free_bytes.load(Relaxed))
            ),
            Refusal::FileSizeLimit => "its file would pass the limit on file size (ulimit -f)".to_owned(),
            Refusal::TooManyMappings => "its process has too many spilled ranges".to_owned(),
            Refusal::System => {
                let error = std::io::Error::from_raw_os_error(control.errno.load(Relaxed) as i32);
                format!("no file could be made in {directory} ({error})")
            }
        };
        format!("some memory could not spill, as {why}; it was taken from RAM, as without --spill")
    }
}
