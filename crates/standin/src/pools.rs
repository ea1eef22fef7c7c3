//! `cudaMallocAsync`. Its pool here keeps nothing that has been freed, so it reserves just what is in use.

use crate::export::{Out, put};
use crate::{accounts, context, memory, rehearsal};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};

/// The attributes for a pool's peak reserved and peak used bytes. Each is numbered just after the current figure's.
const PEAKS: [c_int; 2] = [6, 8];
/// Attributes with lower numbers are flags, and not sizes.
const FIRST_SIZE: c_int = 4;

/// Each device's use, and its peak.
fn pools() -> MutexGuard<'static, BTreeMap<c_int, (u64, u64)>> {
    static POOLS: Mutex<BTreeMap<c_int, (u64, u64)>> = Mutex::new(BTreeMap::new());
    POOLS.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

export!(
    fn cudaMallocAsync(out: Out<usize>, bytes: usize) {
        let address = memory::allocate(bytes, accounts::charge_once)?;
        rehearsal::record(address, bytes as i64, 0, context::device() as u8);
        put(out, address)?;
        let mut pools = pools();
        let (used, peak) = pools.entry(context::device()).or_default();
        *used += bytes as u64;
        *peak = (*peak).max(*used);
        Ok(())
    }
    fn cudaFreeAsync(address: usize) {
        rehearsal::record(address, -1, 0, 0);
        memory::free(address).map(|(bytes, device)| pools().entry(device).or_default().0 -= bytes as u64)
    }
    fn cudaDeviceGetDefaultMemPool(out: Out<usize>, device: c_int) {
        put(out, device as usize + 1)
    }
    fn cudaMemPoolGetAttribute(pool: usize, attribute: c_int, out: Out<u64>) {
        let (used, peak) = pools().get(&(pool as c_int - 1)).copied().unwrap_or_default();
        put(out.filter(|_| attribute >= FIRST_SIZE), if PEAKS.contains(&attribute) { peak } else { used })
    }
    fn cudaMemPoolSetAttribute(pool: usize, attribute: c_int) {
        pools().entry(pool as c_int - 1).and_modify(|it| it.1 = if PEAKS.contains(&attribute) { it.0 } else { it.1 });
        Ok(())
    }
    fn cudaDeviceGetGraphMemAttribute(_: c_int, _: c_int, out: Out<u64>) {
        put(out, 0)
    }
);

alias! { cuMemAllocAsync = cudaMallocAsync, cuMemFreeAsync = cudaFreeAsync }
succeed!(cudaMemPoolTrimTo cudaMemPoolSetAccess cudaDeviceSetGraphMemAttribute);
