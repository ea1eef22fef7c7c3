//! Allocations and copies. Device memory is address space of the host's, most of which is never touched.

use crate::accounts::{self, Estimate};
use crate::context::{self, INVALID_VALUE, OUT_OF_MEMORY, fail};
use crate::export::{Out, Status, put};
use crate::machine::MACHINE;
use crate::{capture, notes, rehearsal, system};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};

/// Larger copies are skipped, so that their pages take no memory. Masks, lengths and counters are smaller.
pub const MAX_COPY_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Pinned,
    Managed,
    Device(c_int),
}

/// Each block's size and kind, by its address.
fn blocks() -> MutexGuard<'static, BTreeMap<usize, (usize, Kind)>> {
    static BLOCKS: Mutex<BTreeMap<usize, (usize, Kind)>> = Mutex::new(BTreeMap::new());
    BLOCKS.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

pub fn map(bytes: usize, kind: Kind) -> Result<usize, Status> {
    // SAFETY: a new mapping, wherever there is room.
    let address = unsafe { system::mmap(0, bytes.max(1), system::READ_WRITE, system::UNRESERVED, -1, 0) };
    if address == system::MAP_FAILED {
        return Err(fail(OUT_OF_MEMORY));
    }
    // SAFETY: as above. A huge page would make each small copy cost 2 MiB.
    unsafe { system::madvise(address, bytes.next_multiple_of(PAGE_BYTES), system::NO_HUGE_PAGES) };
    blocks().insert(address, (bytes, kind));
    Ok(address)
}

pub fn unmap(address: usize) -> Result<(usize, Kind), Status> {
    let (bytes, kind) = blocks().remove(&address).ok_or_else(|| fail(INVALID_VALUE))?;
    // SAFETY: it is a whole mapping that `map` made.
    unsafe { system::munmap(address, bytes.max(1)) };
    Ok((bytes, kind))
}

/// `charge` is `accounts::charge` or `accounts::charge_once`.
pub fn allocate(bytes: usize, charge: fn(usize, Estimate) -> bool) -> Result<usize, Status> {
    let (card, request) = (context::current()?, Estimate::exact(bytes as u64));
    charge(card, request).then_some(()).ok_or_else(|| fail(OUT_OF_MEMORY))?;
    map(bytes, Kind::Device(context::device())).inspect_err(|_| accounts::refund(card, request))
}

/// Gives the size that was freed, and its device.
pub fn free(address: usize) -> Result<(usize, c_int), Status> {
    let (bytes, Kind::Device(device)) = unmap(address)? else { return Err(fail(INVALID_VALUE)) };
    accounts::refund(context::card_of(device)?, Estimate::exact(bytes as u64));
    Ok((bytes, device))
}

/// The start, size and kind of the block that holds an address.
pub fn block_at(address: usize) -> Option<(usize, usize, Kind)> {
    let before = blocks().range(..=address).next_back().map(|(start, (bytes, kind))| (*start, *bytes, *kind));
    before.filter(|(start, bytes, _)| address < start + bytes)
}

fn kind_at(address: usize) -> Option<Kind> {
    block_at(address).map(|it| it.2)
}

/// Whether a copy of this size is really made. The limit is lower in a rehearsal, where the agent writes the known
/// values, and larger copies would only take host memory.
fn is_done(bytes: usize) -> bool {
    (1..=if rehearsal::is_on() { PAGE_BYTES } else { MAX_COPY_BYTES }).contains(&bytes)
}

fn copy(to: *mut u8, from: *const u8, bytes: usize) -> Result<(), Status> {
    if is_done(bytes) {
        // SAFETY: both are the caller's, and device memory is ordinary memory here.
        unsafe { to.copy_from(from, bytes) };
    }
    Ok(())
}

fn fill(to: *mut u8, byte: c_int, bytes: usize) -> Result<(), Status> {
    if is_done(bytes) {
        // SAFETY: as in `copy`.
        unsafe { to.write_bytes(byte as u8, bytes) };
    }
    Ok(())
}

#[repr(C)]
struct PointerAttributes {
    /// Unregistered, host, device or managed.
    kind: c_int,
    device: c_int,
    on_device: usize,
    on_host: usize,
}

export!(
    fn cudaMalloc(out: Out<usize>, bytes: usize) {
        capture::forbid_unless_relaxed()?;
        // During a capture PyTorch frees nothing, and so doesn't ask again.
        let address =
            allocate(bytes, if capture::graph().is_some() { accounts::charge_once } else { accounts::charge })?;
        accounts::end_request();
        put(out, address)
    }
    /// Its callers have no cache to free, and so don't ask again.
    fn cuMemAlloc_v2(out: Out<usize>, bytes: usize) {
        put(out, allocate(bytes, accounts::charge_once)?)
    }
    fn cudaFree(address: usize) {
        capture::forbid_unless_relaxed()?;
        match kind_at(address) {
            Some(Kind::Managed) => unmap(address).map(drop),
            _ if address == 0 => context::current().map(drop),
            _ => free(address).map(drop),
        }
    }
    fn cudaMallocManaged(out: Out<usize>, bytes: usize) {
        notes::assume("managed memory, such as a paged optimizer's, moves to the host when the device is full");
        context::current().and_then(|_| put(out, map(bytes, Kind::Managed)?))
    }
    fn cudaMemGetInfo(free: Out<u64>, total: Out<u64>) {
        put(free, accounts::free_bytes(context::current()?)).and(put(total, MACHINE.bytes))
    }
    fn cudaHostAlloc(out: Out<usize>, bytes: usize) {
        let address = context::current().and_then(|_| map(bytes, Kind::Pinned))?;
        // SAFETY: the block is new.
        unsafe { rehearsal::pinned::add(address, bytes) };
        put(out, address)
    }
    fn cudaFreeHost(address: usize) {
        capture::forbid_unless_relaxed()?;
        unmap(address).map(|(bytes, _)| rehearsal::pinned::remove(address, bytes))
    }
    fn cudaHostGetDevicePointer(out: Out<usize>, address: usize) {
        put(out, address)
    }
    fn cudaPointerGetAttributes(out: Out<PointerAttributes>, address: usize) {
        let (kind, device, on_device, on_host) = match kind_at(address) {
            None => (0, -2, 0, address),
            Some(Kind::Pinned) => (1, context::device(), address, address),
            Some(Kind::Managed) => (3, context::device(), address, address),
            Some(Kind::Device(device)) => (2, device, address, 0),
        };
        put(out, PointerAttributes { kind, device, on_device, on_host })
    }
    fn cuPointerGetAttribute(out: Out<usize>, attribute: c_int, address: usize) {
        const DEVICE_POINTER: c_int = 3;
        const RANGE_START: c_int = 11;
        const RANGE_SIZE: c_int = 12;
        let (start, bytes, _) = block_at(address).ok_or(INVALID_VALUE)?;
        match attribute {
            DEVICE_POINTER => put(out, address),
            RANGE_START => put(out, start),
            RANGE_SIZE => put(out, bytes),
            _ => Err(INVALID_VALUE),
        }
    }
    fn cuMemGetAddressRange_v2(start: Out<usize>, bytes: Out<usize>, address: usize) {
        block_at(address).map_or(Err(INVALID_VALUE), |it| put(start, it.0).and(put(bytes, it.1)))
    }

    fn cudaMemcpy(to: *mut u8, from: *const u8, bytes: usize) {
        capture::forbid().and_then(|()| copy(to, from, bytes))
    }
    fn cudaMemcpyAsync(to: *mut u8, from: *const u8, bytes: usize) {
        copy(to, from, bytes)
    }
    fn cudaMemcpyPeerAsync(to: *mut u8, _: c_int, from: *const u8, _: c_int, bytes: usize) {
        copy(to, from, bytes)
    }
    fn cudaMemcpy2DAsync(to: *mut u8, to_pitch: usize, from: *const u8, from_pitch: usize, width: usize, rows: usize) {
        let mut rows = 0..if is_done(width * rows) { rows } else { 0 };
        rows.try_for_each(|row| copy(to.wrapping_add(row * to_pitch), from.wrapping_add(row * from_pitch), width))
    }
    fn cudaMemset(to: *mut u8, byte: c_int, bytes: usize) {
        fill(to, byte, bytes)
    }
);

succeed!(cudaHostRegister cudaHostUnregister cudaMemcpyToSymbol cudaMemPrefetchAsync cudaMemPrefetchAsync_v2);
succeed!(cudaMemcpyToSymbolAsync cudaMemAdvise cudaMemAdvise_v2 cuMemHostRegister_v2 cuMemHostUnregister);

alias! {
    cuMemFree_v2 = cudaFree, cuMemGetInfo_v2 = cudaMemGetInfo, cuMemAllocManaged = cudaMallocManaged,
    cuMemHostAlloc = cudaHostAlloc, cuMemAllocHost_v2 = cudaHostAlloc, cuMemFreeHost = cudaFreeHost,
    cuMemHostGetDevicePointer_v2 = cudaHostGetDevicePointer, cudaMallocHost = cudaHostAlloc,
    cuMemcpy = cudaMemcpy, cuMemcpyHtoD_v2 = cudaMemcpy, cuMemcpyDtoH_v2 = cudaMemcpy, cuMemcpyDtoD_v2 = cudaMemcpy,
    cuMemcpyAsync = cudaMemcpyAsync, cuMemcpyHtoDAsync_v2 = cudaMemcpyAsync, cuMemcpyDtoHAsync_v2 = cudaMemcpyAsync,
    cuMemcpyDtoDAsync_v2 = cudaMemcpyAsync, cudaMemcpyPeer = cudaMemcpyPeerAsync, cudaMemcpy2D = cudaMemcpy2DAsync,
    cuMemsetD8_v2 = cudaMemset, cuMemsetD8Async = cudaMemset, cudaMemsetAsync = cudaMemset
}
