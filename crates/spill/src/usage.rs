//! What the kernel says is in use. The library reads this itself, so it works even if the watcher is slow or gone.

use crate::control::Control;
use crate::sys::{self, File};
use core::ffi::CStr;
use core::sync::atomic::Ordering::Relaxed;

/// The lines that add up to what can't be reclaimed, with their units: in cgroup v1, v2, and `/proc/meminfo`.
const FIGURES: [(&[u8], i64); 4] =
    [(b"total_rss", 1), (b"total_shmem", 1), (b"MemTotal:", 1024), (b"MemAvailable:", -1024)];
const V2_FIGURES: [(&[u8], i64); 2] = [(b"anon", 1), (b"shmem", 1)];

pub fn used_bytes(control: &Control) -> Option<i64> {
    // SAFETY: a `Path` always ends in a zero.
    let file = File::open(unsafe { CStr::from_ptr(control.usage_file().as_ptr()) }, 0).ok()?;
    let (mut figures, mut sum, mut found) = (&FIGURES[..], 0i64, 0);
    let used = file.find_line(|line| {
        let mut words = sys::words(line);
        let name = words.next()?;
        // v2 begins with this line. v1 has a `shmem` too, which leaves out the cgroups below.
        if name == V2_FIGURES[0].0 {
            figures = &V2_FIGURES;
        }
        let unit = figures.iter().find(|figure| figure.0 == name)?.1;
        (sum, found) = (sum.saturating_add((sys::number(words.next()?, 10)? as i64).saturating_mul(unit)), found + 1);
        (found == 2).then_some(sum)
    });
    // An old kernel has no line for shared memory.
    Some(used.or((found > 0).then_some(sum))?.saturating_add(control.usage_offset.load(Relaxed)))
}

/// `None` once the process has gone.
pub fn anon_bytes(pid: u32) -> Option<u64> {
    let (mut path, mut text) = ([0; 32], [0; 128]);
    let file = File::open(sys::numbered_path(&mut path, &[b"/proc/"], pid.into(), c"/statm")?, 0).ok()?;
    let mut pages = sys::words(file.read(&mut text)?).map(|word| sys::number(word, 10));
    pages.next()?.filter(|size| *size > 0)?;
    Some(pages.next()??.saturating_sub(pages.next()??) * sys::page_bytes() as u64)
}
