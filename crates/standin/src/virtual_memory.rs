//! The driver's virtual memory, which `expandable_segments` uses: address space first, and memory for it later.

use crate::accounts::{self, Estimate};
use crate::context::{self, INVALID_VALUE, OUT_OF_MEMORY};
use crate::export::{Out, handle, put};
use crate::memory::{self, Kind};
use crate::rehearsal;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::sync::Mutex;

const GRANULARITY_BYTES: usize = 2 << 20;
/// What the driver recommends. FlashInfer's three small buffers for all-reduce take 1.5 GiB in vLLM's logs.
const MULTICAST_GRANULARITY_BYTES: usize = 512 << 20;

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kinds: [c_int; 3],
    device: c_int,
}

/// Each handle's card and size.
static HANDLES: Mutex<BTreeMap<usize, (usize, u64)>> = Mutex::new(BTreeMap::new());

export!(
    fn cuMemAddressReserve(out: Out<usize>, bytes: usize) {
        put(out, memory::map(bytes, Kind::Device(context::device()))?)
    }
    fn cuMemAddressFree(address: usize) {
        memory::unmap(address).map(drop)
    }
    fn cuMemGetAllocationGranularity(out: Out<usize>) {
        put(out, GRANULARITY_BYTES)
    }
    fn cuMemCreate(out: Out<usize>, bytes: u64, properties: &Properties) {
        let (card, handle) = (context::open(properties.device)?, handle());
        accounts::charge(card, Estimate::exact(bytes)).then_some(()).ok_or(OUT_OF_MEMORY)?;
        HANDLES.lock().map_err(|_| INVALID_VALUE)?.insert(handle, (card, bytes));
        put(out, handle)
    }
    /// PyTorch calls this after it has mapped the last piece of a request.
    fn cuMemSetAccess() {
        accounts::end_request();
        Ok(())
    }
    fn cuMemMap(address: usize, bytes: usize) {
        rehearsal::set_mapped(address..address + bytes, true);
        Ok(())
    }
    fn cuMemUnmap(address: usize, bytes: usize) {
        rehearsal::set_mapped(address..address + bytes, false);
        Ok(())
    }
    fn cuMemRelease(handle: usize) {
        let released = HANDLES.lock().map_err(|_| INVALID_VALUE)?.remove(&handle);
        released.into_iter().for_each(|(card, bytes)| accounts::refund(card, Estimate::exact(bytes)));
        Ok(())
    }
    fn cuMulticastGetGranularity(out: Out<usize>, _: usize, is_recommended: c_int) {
        put(out, if is_recommended == 1 { MULTICAST_GRANULARITY_BYTES } else { GRANULARITY_BYTES })
    }
    /// The receiver maps the memory without being charged for it, so any descriptor will do.
    fn cuMemExportToShareableHandle(out: Out<c_int>) {
        put(out, File::open("/dev/null").map_err(|_| INVALID_VALUE)?.into_raw_fd())
    }
);

create!(cuMemImportFromShareableHandle cuMulticastCreate);
succeed!(cuMulticastAddDevice cuMulticastBindMem cuMulticastUnbind cuMemsetD16_v2 cuMemsetD32_v2 cuMemsetD32Async
    cuStreamWriteValue32 cuStreamWriteValue32_v2);
succeed!(cuLogsRegisterCallback cuLogsUnregisterCallback);
