//! The CUDA runtime that PyTorch's allocator is linked with.

use super::imports::{Library, functions};
use crate::control::Refusal;
use crate::sys::Errno;
use core::ffi::{c_int, c_uint};

pub type Status = c_int;
pub const OUT_OF_MEMORY: Status = 2;
/// `cudaHostAllocPortable | cudaHostAllocMapped`. With unified addressing, every device uses the host's own address.
const MAPPED_EVERYWHERE: c_uint = 3;

functions! {
    find;
    fn cudaMalloc(out: &mut usize, bytes: usize) -> Status;
    fn cudaFree(address: usize) -> Status;
    fn cudaHostAlloc(out: &mut usize, bytes: usize, flags: c_uint) -> Status;
    fn cudaHostGetDevicePointer(out: &mut usize, address: usize, flags: c_uint) -> Status;
    fn cudaFreeHost(address: usize) -> Status;
    fn cudaGetDevice(out: &mut c_int) -> Status;
    fn cudaMemGetInfo(free: &mut usize, total: &mut usize) -> Status;
    fn cudaGetLastError() -> Status;
    fn cudaDeviceSynchronize() -> Status;
}

/// The driver is loaded only once CUDA has started.
mod driver {
    use super::{Status, functions};

    functions! {
        find;
        fn cuCtxGetCurrent(out: &mut usize) -> Status;
        fn cuCtxSetCurrent(context: usize) -> Status;
    }
}

pub fn malloc(out: &mut usize, bytes: usize) -> Status {
    cudaMalloc(out, bytes)
}

pub fn free(address: usize) -> Status {
    cudaFree(address)
}

pub fn clear_error() {
    cudaGetLastError();
}

pub fn device() -> Option<usize> {
    let mut device = 0;
    (cudaGetDevice(&mut device) == 0).then_some(device as usize)
}

pub fn free_bytes() -> Option<usize> {
    let mut free = 0;
    (cudaMemGetInfo(&mut free, &mut 0) == 0).then_some(free)
}

/// The current context. Call it only after `pin`, which finds the driver's functions.
pub fn context() -> usize {
    let mut context = 0;
    driver::cuCtxGetCurrent(&mut context);
    context
}

pub fn pin(bytes: usize) -> Result<usize, (Refusal, Errno)> {
    let refused = |status| (Refusal::NotPinned, status);
    Library::loaded(c"libcuda.so.1").and_then(|library| driver::find(&library)).ok_or(refused(0))?;
    let (mut on_host, mut on_device) = (0, 0);
    match cudaHostAlloc(&mut on_host, bytes, MAPPED_EVERYWHERE) {
        0 => {}
        status => return Err(refused(status)),
    }
    match cudaHostGetDevicePointer(&mut on_device, on_host, 0) {
        0 if on_device == on_host => Ok(on_host),
        status => (cudaFreeHost(on_host), Err(refused(status))).1,
    }
}

/// Waits for the device first: PyTorch frees blocks that queued kernels still use, and relies on `cudaFree` to wait. It
/// switches by context, since switching by device could open a context on the previous device.
pub fn unpin(address: usize, owner: usize) -> Status {
    let current = context();
    driver::cuCtxSetCurrent(owner);
    let (waited, freed) = (cudaDeviceSynchronize(), cudaFreeHost(address));
    driver::cuCtxSetCurrent(current);
    if waited == 0 { freed } else { waited }
}
