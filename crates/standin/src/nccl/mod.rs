//! NCCL. Small collectives give their true results, through files; large ones only wait for every rank.

mod buffers;
mod communicator;
mod groups;
mod messages;

pub use communicator::INVALID_USAGE;

use crate::export::{Out, Status, handle, put};
use crate::{accounts, context, memory};
use buffers::Connection;
use communicator::{CUDA_ERROR, Communicator, bytes};
use std::ffi::{c_char, c_int};
use std::time::SystemTime;

#[repr(C)]
struct UniqueId([u64; 16]);

/// Sums, maxima and minima of the types that counters and flags have. Any other result is the first rank's values.
fn reduce(all: Vec<Vec<u8>>, kind: usize, operation: c_int) -> Vec<u8> {
    macro_rules! fold {
        ($number:ty, $sum:expr) => {{
            let (width, number) =
                (size_of::<$number>(), |it: &[u8]| <$number>::from_le_bytes(it.try_into().unwrap_or_default()));
            let pick = |a: $number, b: $number| match operation {
                0 => $sum(a, b),
                2 => a.max(b),
                3 => a.min(b),
                _ => a,
            };
            let pairs = |a: Vec<u8>, b: Vec<u8>| -> Vec<u8> {
                a.chunks(width)
                    .zip(b.chunks(width))
                    .flat_map(|(a, b)| pick(number(a), number(b)).to_le_bytes())
                    .collect()
            };
            all.into_iter().reduce(pairs)
        }};
    }
    let result = match kind {
        1 => fold!(u8, u8::wrapping_add),
        2 => fold!(i32, i32::wrapping_add),
        4 => fold!(i64, i64::wrapping_add),
        7 => fold!(f32, std::ops::Add::add),
        8 => fold!(f64, std::ops::Add::add),
        _ => all.into_iter().next(),
    };
    result.unwrap_or_default()
}

export!(
    fn ncclGetUniqueId(out: Out<UniqueId>) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        put(out, UniqueId([now ^ u64::from(std::process::id()) << 40; 16]))
    }
    fn ncclCommInitRank(out: Out<*mut Communicator>, ranks: c_int, id: UniqueId, rank: c_int) {
        put(out, Box::into_raw(Communicator::join(id.0[0], ranks as usize, rank as usize)?))
    }
    fn ncclCommInitRankScalable(out: Out<*mut Communicator>, ranks: c_int, rank: c_int, _: c_int, first: &UniqueId) {
        put(out, Box::into_raw(Communicator::join(first.0[0], ranks as usize, rank as usize)?))
    }
    /// One thread then makes the calls of every rank in turn, so no rank may wait for another.
    fn ncclCommInitAll(out: *mut *mut Communicator, ranks: c_int, devices: *const c_int) {
        for rank in 0..ranks as usize {
            // SAFETY: the caller has an element for each rank in both lists, unless it names no devices.
            unsafe {
                let card = context::open(devices.as_ref().map_or(rank as c_int, |_| *devices.add(rank)))?;
                out.add(rank).write(Box::into_raw(Communicator::open(None, card, ranks as usize, rank)?));
            }
        }
        Ok(())
    }
    fn ncclCommSplit(group: &mut Communicator, colour: c_int, key: c_int, out: Out<*mut Communicator>) {
        put(out, group.split(colour, key)?.map_or_else(std::ptr::null_mut, Box::into_raw))
    }
    fn ncclCommDestroy(group: Option<&mut Communicator>) {
        group.into_iter().for_each(|it| accounts::refund(it.card, std::mem::take(&mut it.buffers.total)));
        Ok(())
    }
    fn ncclCommCount(group: &Communicator, out: Out<c_int>) {
        put(out, group.ranks as c_int)
    }
    fn ncclCommUserRank(group: &Communicator, out: Out<c_int>) {
        put(out, group.rank as c_int)
    }
    fn ncclCommGetAsyncError(_: usize, out: Out<Status>) {
        put(out, 0)
    }
    fn ncclCommRegister(_: usize, _: usize, _: usize, out: Out<usize>) {
        put(out, handle())
    }
    fn ncclCommWindowRegister(_: usize, _: usize, _: usize, out: Out<usize>) {
        put(out, handle())
    }
    fn ncclMemAlloc(out: Out<usize>, bytes: usize) {
        put(out, memory::allocate(bytes, accounts::charge_once).or(Err(CUDA_ERROR))?)
    }
    fn ncclMemFree(address: usize) {
        memory::free(address).map(drop).or(Err(CUDA_ERROR))
    }
    /// Scaling is left out, so the operation is a plain sum.
    fn ncclRedOpCreatePreMulSum(out: Out<c_int>) {
        put(out, 0)
    }

    fn ncclAllReduce(
        from: *const u8,
        to: *mut u8,
        count: usize,
        kind: u32,
        operation: c_int,
        group: &mut Communicator,
    ) {
        group.connect(buffers::for_reduction(bytes(count, kind as usize)).chain([Connection::Tree]))?;
        group.collect((from, to), bytes(count, kind as usize), |all| reduce(all, kind as usize, operation))
    }
    fn ncclReduceScatter(
        from: *const u8,
        to: *mut u8,
        count: usize,
        kind: u32,
        operation: c_int,
        group: &mut Communicator,
    ) {
        let (part, rank) = (bytes(count, kind as usize), group.rank);
        group.connect(buffers::for_reduction(part * group.ranks))?;
        group.collect((from, to), part * group.ranks, |all| {
            reduce(all, kind as usize, operation)[rank * part..][..part].to_vec()
        })
    }
    fn ncclReduce(
        from: *const u8,
        to: *mut u8,
        count: usize,
        kind: u32,
        operation: c_int,
        root: c_int,
        group: &mut Communicator,
    ) {
        group.connect([Connection::Ring])?;
        let is_root = root as usize == group.rank;
        group.collect((from, if is_root { to } else { from.cast_mut() }), bytes(count, kind as usize), |all| {
            if is_root { reduce(all, kind as usize, operation) } else { Vec::new() }
        })
    }
    fn ncclAlltoAll(from: *const u8, to: *mut u8, count: usize, kind: u32, group: &mut Communicator) {
        let (part, rank) = (bytes(count, kind as usize), group.rank);
        group.connect_to_all()?;
        group.collect((from, to), part * group.ranks, |all| {
            all.iter().flat_map(|sent| &sent[rank * part..][..part]).copied().collect()
        })
    }
    fn ncclAllGather(from: *const u8, to: *mut u8, count: usize, kind: u32, group: &mut Communicator) {
        group.connect(buffers::for_reduction(bytes(count, kind as usize) * group.ranks))?;
        group.collect((from, to), bytes(count, kind as usize), |all| all.concat())
    }
    fn ncclGather(from: *const u8, to: *mut u8, count: usize, kind: u32, root: c_int, group: &mut Communicator) {
        let is_root = root as usize == group.rank;
        let peers = (0..group.ranks).filter(|_| is_root).map(Connection::Receive);
        group.connect(peers.chain([Connection::Send(root as usize)]))?;
        group.collect((from, if is_root { to } else { from.cast_mut() }), bytes(count, kind as usize), |all| {
            if is_root { all.concat() } else { Vec::new() }
        })
    }
    fn ncclBcast(buffer: *mut u8, count: usize, kind: u32, root: c_int, group: &mut Communicator) {
        Err(ncclBroadcast(buffer, buffer, count, kind, root, group))
    }
    fn ncclBroadcast(from: *const u8, to: *mut u8, count: usize, kind: u32, root: c_int, group: &mut Communicator) {
        group.connect([Connection::Ring])?;
        if group.directory.is_none() {
            groups::note_broadcast((root as usize == group.rank).then_some(from), to, bytes(count, kind as usize));
        }
        let from = if root as usize == group.rank { from } else { to };
        group.collect((from, to), bytes(count, kind as usize), |mut all| all.swap_remove(root as usize))
    }
);

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const c_char {
    c"refused by the stand-in GPU".as_ptr()
}

succeed!(ncclCommFinalize ncclCommDeregister ncclCommWindowDeregister ncclRedOpDestroy);
// The forms with a configuration take it last.
alias! {
    ncclCommAbort = ncclCommDestroy, ncclCommInitRankConfig = ncclCommInitRank, ncclAllGatherConfig = ncclAllGather,
    ncclAllReduceConfig = ncclAllReduce, ncclAlltoAllConfig = ncclAlltoAll, ncclBroadcastConfig = ncclBroadcast,
    ncclGatherConfig = ncclGather, ncclReduceConfig = ncclReduce, ncclReduceScatterConfig = ncclReduceScatter
}
