//! PyTorch's shared tensors, in which DataLoader workers pass their batches.
//!
//! PyTorch creates a file in `/dev/shm`, maps it and unlinks it, all before it writes to the file or shares it. At the
//! unlink, a file on disk can take its place, with the same address and descriptor.

use crate::lock::Lock;
use crate::pressure::{self, Request};
use crate::sys::{self, Errno, File};
use crate::{file, job, next};
use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

const PREFIX: &[u8] = b"/torch_";
const MIN_BYTES: usize = 256 << 10;

/// The file that was made last.
struct Made {
    name: [u8; 64],
    fd: c_int,
    mapping: Option<(usize, usize)>,
}

static MADE: Lock<Option<Made>> = Lock::new(None);
/// The thread that made it.
static MAKER: AtomicUsize = AtomicUsize::new(0);

pub fn begin_child() {
    MAKER.store(0, Relaxed);
    MADE.reset_in_child();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shm_open(name: *const c_char, flags: c_int, mode: u32) -> c_int {
    // SAFETY: the caller's. A name that could be opened ends in a zero.
    let fd = unsafe { next::shm_open(name, flags, mode) };
    if fd >= 0 && flags & sys::O_EXCL != 0 {
        // SAFETY: as above.
        let given = unsafe { CStr::from_ptr(name) }.to_bytes();
        let mut name = [0; 64];
        if let Some(mut made) = MADE.lock().filter(|_| given.starts_with(PREFIX) && given.len() < name.len()) {
            name[..given.len()].copy_from_slice(given);
            *made = Some(Made { name, fd, mapping: None });
            MAKER.store(sys::pthread_self(), Relaxed);
        }
    }
    fd
}

/// Called with each shared mapping. Only the first one after `shm_open` can be the tensor's.
pub fn note_mapping(fd: c_int, start: usize, bytes: usize) {
    if MAKER.load(Relaxed) == sys::pthread_self()
        && let Some(mut made) = MADE.lock()
    {
        *made = made.take().filter(|it| it.fd == fd && it.mapping.is_none());
        made.iter_mut().for_each(|made| made.mapping = Some((start, bytes)));
    }
}

/// An unmapped file is not to be replaced.
pub fn note_unmapping() {
    if MAKER.load(Relaxed) == sys::pthread_self() {
        MAKER.store(0, Relaxed);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shm_unlink(name: *const c_char) -> c_int {
    // SAFETY: the caller's.
    let status = unsafe { next::shm_unlink(name) };
    if status == 0 && MAKER.load(Relaxed) == sys::pthread_self() {
        // SAFETY: a name that could be removed ends in a zero.
        let name = unsafe { CStr::from_ptr(name) };
        let is_it = |made: &mut Made| CStr::from_bytes_until_nul(&made.name).is_ok_and(|known| known == name);
        if let Some(Made { fd, mapping: Some((start, bytes)), .. }) = MADE.lock().and_then(|mut it| it.take_if(is_it)) {
            replace(fd, start, bytes);
        }
    }
    status
}

fn replace(fd: c_int, start: usize, bytes: usize) -> Option<()> {
    let control = job::control()?;
    // Under the `file_system` strategy the descriptor is closed at once, and the name goes when the tensor does.
    let is_wanted = bytes >= MIN_BYTES && is_untouched(fd, start) && pressure::should_spill(bytes, Request::Mapping);
    is_wanted.then_some(())?;
    control.shared_bytes.fetch_add(bytes as u64, SeqCst);
    let refund = |failure: &file::Failure| {
        let _ = control.shared_bytes.fetch_update(SeqCst, SeqCst, |it| Some(it.saturating_sub(bytes as u64)));
        job::report(*failure);
    };
    let (file, _) = file::create(control, bytes, false).inspect_err(refund).ok()?;
    // SAFETY: both files hold only zeros, and nobody else has the old one.
    unsafe { swap_file(&file, fd, start, bytes) }.map_err(file::failure).inspect_err(refund).ok()?;
    job::note_peak();
    Some(())
}

/// Puts the new file under both the descriptor and the mapping, or under neither.
///
/// # Safety
/// Both files hold the same bytes, and no other thread uses the old one.
unsafe fn swap_file(new: &File, fd: c_int, start: usize, bytes: usize) -> Result<(), Errno> {
    // SAFETY: the caller's.
    unsafe {
        let point_at = |file: &File| sys::call(sys::DUP3, [file.0 as usize, fd as usize, sys::O_CLOEXEC as usize]);
        let old = File(sys::call(sys::DUP, [fd as usize])? as c_int);
        let mapping = sys::map(bytes, sys::READ_WRITE, sys::MAP_SHARED, new.0)?;
        let moved = point_at(new).and_then(|_| {
            sys::move_mapping(mapping, start, bytes, sys::READ_WRITE).inspect_err(|_| _ = point_at(&old))
        });
        moved.map(drop).inspect_err(|_| sys::unmap(mapping, bytes))
    }
}

/// The descriptor is still open on a file that was never written to, and the mapping is still there.
fn is_untouched(fd: c_int, start: usize) -> bool {
    const SEEK_DATA: usize = 3;
    const ENXIO: c_int = 6;
    let mut resident = 1u8;
    // SAFETY: `mincore` writes one byte for one page, and fails where nothing is mapped.
    unsafe {
        sys::call(sys::LSEEK, [fd as usize, 0, SEEK_DATA]) == Err(ENXIO)
            && sys::call(sys::MINCORE, [start, 1, &raw mut resident as usize]).is_ok()
    }
}
