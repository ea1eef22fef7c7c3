//! NVML, from the same accounts. A device's handle is its card's number, plus one.

use crate::accounts;
use crate::export::{Out, Status, put, put_text};
use crate::machine::{self, MACHINE};
use std::ffi::{CStr, c_char, c_int};

const INVALID_ARGUMENT: Status = 2;
pub const NOT_SUPPORTED: Status = 3;
const INSUFFICIENT_SIZE: Status = 7;
const DRIVER_RELEASE: &str = "595.45.04";

/// `nvmlProcessInfo_t` in its second and third versions. The first ends after `bytes`.
#[repr(C)]
struct Process {
    pid: u32,
    bytes: u64,
    partitions: [u32; 2],
}

fn handle_of(card: usize, out: Out<usize>) -> Result<(), Status> {
    if card < MACHINE.count { put(out, card + 1) } else { Err(INVALID_ARGUMENT) }
}

fn processes<T>(device: usize, count: &mut u32, out: *mut T, entry: fn(u32, u64) -> T) -> Result<(), Status> {
    let holdings = accounts::holdings(device - 1);
    if (std::mem::replace(count, holdings.len() as u32) as usize) < holdings.len() {
        return Err(INSUFFICIENT_SIZE);
    }
    for (index, (pid, bytes)) in holdings.into_iter().enumerate() {
        // SAFETY: the caller has room for this many.
        unsafe { out.add(index).write(entry(pid + MACHINE.pid_offset, bytes)) };
    }
    Ok(())
}

export!(
    fn nvmlDeviceGetCount_v2(out: Out<u32>) {
        put(out, MACHINE.count as u32)
    }
    fn nvmlDeviceGetHandleByIndex_v2(card: u32, out: Out<usize>) {
        handle_of(card as usize, out)
    }
    fn nvmlDeviceGetHandleByPciBusId_v2(id: *const c_char, out: Out<usize>) {
        // SAFETY: it is a C string.
        let id = unsafe { CStr::from_ptr(id) }.to_string_lossy();
        handle_of(
            id.split(':').nth(1).and_then(|bus| usize::from_str_radix(bus, 16).ok()).ok_or(INVALID_ARGUMENT)?,
            out,
        )
    }
    fn nvmlDeviceGetName(_: usize, out: *mut c_char, capacity: u32) {
        put_text(out, capacity as usize, &MACHINE.name)
    }
    fn nvmlDeviceGetUUID(device: usize, out: *mut c_char, capacity: u32) {
        put_text(out, capacity as usize, &machine::uuid_text(device - 1))
    }
    /// The total, the free and the used.
    fn nvmlDeviceGetMemoryInfo(device: usize, out: Out<[u64; 3]>) {
        let free = accounts::free_bytes(device - 1);
        put(out, [MACHINE.bytes, free, MACHINE.bytes - free])
    }
    /// A version, the total, what the driver keeps, the free and the used.
    fn nvmlDeviceGetMemoryInfo_v2(device: usize, out: &mut [u64; 5]) {
        let free = accounts::free_bytes(device - 1);
        out[1..].copy_from_slice(&[MACHINE.bytes, 0, free, MACHINE.bytes - free]);
        Ok(())
    }
    fn nvmlDeviceGetComputeRunningProcesses(device: usize, count: &mut u32, out: *mut [u64; 2]) {
        processes(device, count, out, |pid, bytes| [pid.into(), bytes])
    }
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: usize, count: &mut u32, out: *mut Process) {
        processes(device, count, out, |pid, bytes| Process { pid, bytes, partitions: [u32::MAX; 2] })
    }
    fn nvmlDeviceGetCudaComputeCapability(_: usize, major: Out<c_int>, minor: Out<c_int>) {
        put(major, MACHINE.capability / 10).and(put(minor, MACHINE.capability % 10))
    }
    /// Of the multiprocessors, and of the memory.
    fn nvmlDeviceGetUtilizationRates(_: usize, out: Out<[u32; 2]>) {
        put(out, [0; 2])
    }
    fn nvmlSystemGetCudaDriverVersion_v2(out: Out<c_int>) {
        put(out, crate::context::DRIVER_VERSION)
    }
    fn nvmlSystemGetDriverVersion(out: *mut c_char, capacity: u32) {
        put_text(out, capacity as usize, DRIVER_RELEASE)
    }
    fn nvmlDeviceGetIndex(device: usize, out: Out<u32>) {
        put(out, device as u32 - 1)
    }
    fn nvmlDeviceGetHandleByUUID(id: *const c_char, out: Out<usize>) {
        // SAFETY: it is a C string.
        let id = unsafe { CStr::from_ptr(id) }.to_string_lossy();
        handle_of((0..MACHINE.count).find(|it| machine::uuid_text(*it) == id).ok_or(INVALID_ARGUMENT)?, out)
    }
    fn nvmlDeviceGetP2PStatus(_: usize, _: usize, _: c_int, out: Out<c_int>) {
        const PEERS_NOT_SUPPORTED: c_int = 5;
        put(out, if MACHINE.nvlinks > 0 { 0 } else { PEERS_NOT_SUPPORTED })
    }
    /// Loggers read the power and the temperature, so these report an idle device.
    fn nvmlDeviceGetPowerUsage(_: usize, out: Out<u32>) {
        put(out, 0)
    }
    fn nvmlDeviceGetTemperature(_: usize, _: c_int, out: Out<u32>) {
        put(out, 0)
    }
    /// The device is part of no fabric of several nodes. The first word is the structure's version, with its size.
    fn nvmlDeviceGetGpuFabricInfoV(_: usize, out: *mut u32) {
        // SAFETY: the caller's structure has the size that its version gives.
        unsafe { out.add(1).write_bytes(0, ((*out & 0xff_ffff) as usize / 4).saturating_sub(1)) };
        Ok(())
    }
    /// Real devices give this answer too.
    fn nvmlDeviceGetMigMode() {
        Err(NOT_SUPPORTED)
    }
);

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString() -> *const c_char {
    c"refused by the stand-in GPU".as_ptr()
}

succeed!(nvmlInit nvmlInit_v2 nvmlInitWithFlags nvmlShutdown);
alias! {
    nvmlDeviceGetCount = nvmlDeviceGetCount_v2, nvmlDeviceGetHandleByIndex = nvmlDeviceGetHandleByIndex_v2,
    nvmlSystemGetCudaDriverVersion = nvmlSystemGetCudaDriverVersion_v2, nvmlDeviceGetMinorNumber = nvmlDeviceGetIndex,
    nvmlDeviceGetComputeRunningProcesses_v2 = nvmlDeviceGetComputeRunningProcesses_v3,
    nvmlDeviceGetClockInfo = nvmlDeviceGetTemperature, nvmlSystemGetConfComputeState = nvmlDeviceGetMigMode,
    nvmlSystemGetConfComputeSettings = nvmlDeviceGetMigMode,
    nvmlDeviceGetNvLinkRemoteDeviceType = nvmlDeviceGetMigMode, nvmlDeviceGetNvLinkRemotePciInfo_v2 = nvmlDeviceGetMigMode
}
