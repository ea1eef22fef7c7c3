//! Streams and events. All work is done as soon as it is queued.

use crate::export::{Out, handle, put};
use crate::{capture, context};
use std::ffi::{c_int, c_void};

/// This is not zero, since autotuners divide by a kernel's time.
const ELAPSED_MS: f32 = 1.0;

export!(
    fn cudaStreamCreateWithPriority(out: Out<usize>) {
        context::current().and_then(|_| put(out, handle()))
    }
    fn cudaStreamGetPriority(_: usize, out: Out<c_int>) {
        put(out, 0)
    }
    fn cudaDeviceGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) {
        put(least, 0).and(put(greatest, -3))
    }
    fn cudaEventElapsedTime(out: Out<f32>) {
        put(out, ELAPSED_MS)
    }
    fn cudaLaunchHostFunc(_: usize, function: extern "C" fn(*mut c_void), argument: *mut c_void) {
        function(argument);
        Ok(())
    }

    fn cudaDeviceSynchronize() {
        context::current().and_then(|_| capture::forbid())
    }
    fn cudaStreamSynchronize(stream: usize) {
        capture::forbid_on(stream)
    }
    fn cudaEventQuery() {
        capture::forbid_unless_relaxed()
    }
    fn cudaEventSynchronize() {
        capture::forbid_unless_relaxed()
    }
);

create!(cudaStreamCreate cudaStreamCreateWithFlags cudaEventCreate cudaEventCreateWithFlags cuStreamCreate cuEventCreate);
succeed!(cudaStreamDestroy cudaStreamQuery cudaStreamWaitEvent cudaEventDestroy cudaEventRecord
    cudaEventRecordWithFlags cuStreamDestroy_v2 cuStreamQuery cuStreamWaitEvent cuEventDestroy_v2 cuEventRecord);
alias! {
    cuStreamCreateWithPriority = cudaStreamCreateWithPriority, cuStreamGetPriority = cudaStreamGetPriority,
    cudaStreamGetFlags = cudaStreamGetPriority, cuCtxSynchronize = cudaDeviceSynchronize,
    cuStreamSynchronize = cudaStreamSynchronize, cuEventQuery = cudaEventQuery, cuEventSynchronize = cudaEventSynchronize,
    cuEventElapsedTime = cudaEventElapsedTime, cuEventElapsedTime_v2 = cudaEventElapsedTime,
    cudaEventElapsedTime_v2 = cudaEventElapsedTime, cuLaunchHostFunc = cudaLaunchHostFunc
}
