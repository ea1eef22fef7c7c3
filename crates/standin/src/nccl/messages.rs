//! NCCL's send and receive, of which scatter, gather and pipelines are made. Small messages arrive, through files.

use super::buffers::Connection;
use super::communicator::{Communicator, SYSTEM_ERROR, bytes, wait_for};
use super::groups;
use crate::export::Status;
use crate::memory::MAX_COPY_BYTES;
use std::cell::RefCell;
use std::path::PathBuf;

struct Receive {
    file: PathBuf,
    sender: Option<u32>,
    to: *mut u8,
    bytes: usize,
}

thread_local! {
    /// Receives are deferred to their group's end, since the peer may be waiting for a send that comes later in it.
    static RECEIVES: RefCell<Vec<Receive>> = const { RefCell::new(Vec::new()) };
}

/// `None` where the other ranks don't run.
fn next_file(group: &mut Communicator, from: usize, to: usize) -> Option<PathBuf> {
    let number = group.messages.entry((from, to)).or_default();
    *number += 1;
    Some(group.directory.as_ref()?.join(format!("message-{from}-{to}-{number}")))
}

fn finish_receives() -> Result<(), Status> {
    for receive in if groups::is_open() { Vec::new() } else { RECEIVES.take() } {
        let message = wait_for(&receive.file, receive.sender)?;
        let _ = std::fs::remove_file(&receive.file);
        // SAFETY: the caller's buffer has room for that many bytes, and lives until its group has ended.
        unsafe { receive.to.copy_from(message.as_ptr(), message.len().min(receive.bytes)) };
    }
    Ok(())
}

export!(
    fn ncclGroupStart() {
        groups::open();
        Ok(())
    }
    fn ncclGroupEnd() {
        groups::close();
        finish_receives()
    }
    fn ncclSend(from: *const u8, count: usize, kind: u32, peer: u32, group: &mut Communicator) {
        group.connect([Connection::Send(peer as usize)])?;
        let Some(file) = next_file(group, group.rank, peer as usize) else { return Ok(()) };
        let message = match bytes(count, kind as usize) {
            // SAFETY: the caller's buffer has that size.
            size @ 1..=MAX_COPY_BYTES => unsafe { std::slice::from_raw_parts(from, size) },
            _ => &[],
        };
        let draft = file.with_extension("draft");
        std::fs::write(&draft, message).and_then(|()| std::fs::rename(draft, file)).map_err(|_| SYSTEM_ERROR)
    }
    fn ncclRecv(to: *mut u8, count: usize, kind: u32, peer: u32, group: &mut Communicator) {
        group.connect([Connection::Receive(peer as usize)])?;
        let sender = group.processes.get(peer as usize).copied();
        let (file, bytes) = (next_file(group, peer as usize, group.rank), bytes(count, kind as usize));
        RECEIVES.with_borrow_mut(|receives| receives.extend(file.map(|file| Receive { file, sender, to, bytes })));
        finish_receives()
    }
);
