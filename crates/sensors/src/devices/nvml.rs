//! NVIDIA's management library, loaded at run time.
//!
//! This uses the raw bindings. The safe wrapper can't fall back to older drivers' functions. It also shuts the library
//! down when dropped, which must not happen in a forked child or under a job that also uses it.

use super::device::{Board, Device, DeviceError, Driver};
use crate::Reading;
use memwarden_bandwidth::Link;
use memwarden_judge::record::devices::Tenant;
use nvml_wrapper_sys::bindings::{
    NvmlLib, nvmlDevice_t, nvmlMemory_t, nvmlMemory_v2_t, nvmlProcessInfo_t,
    nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED as DRIVER_NOT_LOADED,
    nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND as FUNCTION_NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as INSUFFICIENT_SIZE,
    nvmlReturn_enum_NVML_ERROR_NO_PERMISSION as NO_PERMISSION,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED, nvmlReturn_enum_NVML_SUCCESS as SUCCESS, nvmlReturn_t,
};
use std::ffi::{CStr, c_char, c_uint};
use std::sync::Arc;

const LIBRARY: &str = if cfg!(windows) { "nvml.dll" } else { "libnvidia-ml.so.1" };
/// Stops the buffer's growth if a driver keeps calling it too small.
const MAX_TENANTS: usize = 4096;
/// A process's entry is three 64-bit words, but four in early R535 drivers, under the same function's name.
const ENTRY_WORDS: usize = 3;
const WIDE_ENTRY_WORDS: usize = 4;
/// Marks the words that the driver has not written. It is no real pid or size, nor NVML's "not available".
const UNWRITTEN: u64 = u64::MAX - 1;

/// Calls a function that this driver may lack, and turns its status into a `Result`.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        match $library.$function {
            // SAFETY: the bindings give the documented signature. Every handle came from this library, which is
            // never unloaded, and every pointer is to a local value or to a buffer whose length is passed with it.
            Ok(function) => match unsafe { function($($argument),*) } {
                SUCCESS => Ok(()),
                status => Err(status),
            },
            Err(_) => Err(FUNCTION_NOT_FOUND),
        }
    };
}

/// Calls a function that answers with one number about a device.
macro_rules! number {
    ($library:expr, $function:ident($handle:expr)) => {{
        let mut number: c_uint = 0;
        call!($library, $function($handle, &mut number)).ok().map(|()| number)
    }};
}

struct Gpu {
    library: &'static NvmlLib,
    handle: nvmlDevice_t,
    /// The board, which differs from `handle` for a MIG partition.
    board: nvmlDevice_t,
}

// SAFETY: NVML is documented as thread-safe, and a handle is an opaque token that is never dereferenced here.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// The boards that this process may open, in bus order.
pub fn boards(problems: &mut Vec<String>) -> Vec<Board> {
    // SAFETY: this runs the initialisers of the driver's own library, as every NVML client does.
    let Ok(library) = (unsafe { NvmlLib::new(LIBRARY) }) else { return Vec::new() };
    let library: &'static NvmlLib = Box::leak(Box::new(library));
    let mut count = 0;
    match call!(library, nvmlInit_v2()).and_then(|()| call!(library, nvmlDeviceGetCount_v2(&mut count))) {
        Ok(()) | Err(DRIVER_NOT_LOADED) => {}
        Err(status) => problems.push(explain(library, status).to_string()),
    }
    let mut boards = Vec::new();
    for index in 0..count {
        let mut handle = std::ptr::null_mut();
        match call!(library, nvmlDeviceGetHandleByIndex_v2(index, &mut handle)) {
            Ok(()) => {
                let gpu = Gpu { library, handle, board: handle };
                boards.push(Board { partitions: gpu.partitions(), whole: gpu.into_device() });
            }
            // A scheduler has kept it from this job, and CUDA doesn't number it either.
            Err(NO_PERMISSION) => {}
            Err(status) => problems.push(format!("GPU {index}: {}", explain(library, status))),
        }
    }
    boards
}

impl Gpu {
    fn into_device(self) -> Device {
        let model = text(|buffer, length| call!(self.library, nvmlDeviceGetName(self.handle, buffer, length)));
        let uuid = text(|buffer, length| call!(self.library, nvmlDeviceGetUUID(self.handle, buffer, length)));
        Device {
            model: model.unwrap_or("NVIDIA GPU".into()),
            uuid: uuid.unwrap_or_default(),
            serial: self.handle as u64,
            driver: Arc::new(self),
        }
    }

    fn partitions(&self) -> Vec<Device> {
        let (mut mode, mut pending) = (0, 0);
        if call!(self.library, nvmlDeviceGetMigMode(self.handle, &mut mode, &mut pending)).is_err() || mode == 0 {
            return Vec::new();
        }
        let partition = |slot| {
            let mut handle = std::ptr::null_mut();
            call!(self.library, nvmlDeviceGetMigDeviceHandleByIndex(self.handle, slot, &mut handle)).ok()?;
            Some(Self { handle, ..*self }.into_device())
        };
        let slots = number!(self.library, nvmlDeviceGetMaxMigDeviceCount(self.handle));
        (0..slots.unwrap_or(0)).filter_map(partition).collect()
    }
}

impl Driver for Gpu {
    fn name(&self) -> &'static str {
        "NVML"
    }

    fn memory(&self) -> Result<Option<Reading>, DeviceError> {
        let reading = |total: u64, free: u64, reserved: u64| {
            let used_bytes = total.saturating_sub(free);
            Some(Reading {
                limit_bytes: total,
                used_bytes,
                kernel_bytes: reserved.min(used_bytes),
                ..Reading::default()
            })
        };
        let version = size_of::<nvmlMemory_v2_t>() as c_uint | 2 << 24;
        let mut newer = nvmlMemory_v2_t { version, total: 0, reserved: 0, free: 0, used: 0 };
        let first = match call!(self.library, nvmlDeviceGetMemoryInfo_v2(self.handle, &mut newer)) {
            Ok(()) => return Ok(reading(newer.total, newer.free, newer.reserved)),
            Err(status) => status,
        };
        let mut older = nvmlMemory_t { total: 0, free: 0, used: 0 };
        let second = call!(self.library, nvmlDeviceGetMemoryInfo(self.handle, &mut older));
        match second.map_err(|status| if status == FUNCTION_NOT_FOUND { first } else { status }) {
            Ok(()) => Ok(reading(older.total, older.free, 0)),
            Err(NOT_SUPPORTED) => Ok(None),
            Err(status) => Err(explain(self.library, status)),
        }
    }

    fn tenants(&self) -> Option<Vec<Tenant>> {
        let mut room = 16;
        loop {
            let mut words = vec![UNWRITTEN; room * WIDE_ENTRY_WORDS];
            let (mut count, buffer) = (room as c_uint, words.as_mut_ptr().cast::<nvmlProcessInfo_t>());
            let listed =
                match call!(self.library, nvmlDeviceGetComputeRunningProcesses_v3(self.handle, &mut count, buffer)) {
                    Err(FUNCTION_NOT_FOUND) => {
                        call!(self.library, nvmlDeviceGetComputeRunningProcesses_v2(self.handle, &mut count, buffer))
                    }
                    other => other,
                };
            match listed {
                Ok(()) => return Some(tenants_in(&words, room.min(count as usize))),
                Err(INSUFFICIENT_SIZE) if room < MAX_TENANTS => room *= 4,
                Err(_) => return None,
            }
        }
    }

    fn link(&self) -> Option<Link> {
        let (library, board) = (self.library, self.board);
        // The plain maximum is what the slot allows; the device's own may be higher.
        let rated = number!(library, nvmlDeviceGetGpuMaxPcieLinkGeneration(board));
        Link::new(
            number!(library, nvmlDeviceGetCurrPcieLinkGeneration(board))?,
            number!(library, nvmlDeviceGetCurrPcieLinkWidth(board))?,
            rated.or_else(|| number!(library, nvmlDeviceGetMaxPcieLinkGeneration(board)))?,
            number!(library, nvmlDeviceGetMaxPcieLinkWidth(board))?,
        )
    }
}

/// An entry begins with the pid and the bytes. How far the driver has written shows how wide its entries are.
fn tenants_in(words: &[u64], count: usize) -> Vec<Tenant> {
    let is_wide = words[count * ENTRY_WORDS..count * WIDE_ENTRY_WORDS].iter().any(|&word| word != UNWRITTEN);
    let entries = words.chunks(if is_wide { WIDE_ENTRY_WORDS } else { ENTRY_WORDS }).take(count);
    entries.map(|it| Tenant { pid: it[0] as u32, bytes: Some(it[1]).filter(|&bytes| bytes != u64::MAX) }).collect()
}

fn text(fill: impl FnOnce(*mut c_char, c_uint) -> Result<(), nvmlReturn_t>) -> Option<String> {
    let mut buffer = [0u8; 96];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as c_uint).ok()?;
    Some(CStr::from_bytes_until_nul(&buffer).ok()?.to_string_lossy().into_owned())
}

fn explain(library: &NvmlLib, status: nvmlReturn_t) -> DeviceError {
    // SAFETY: the function takes any status, and returns a static, terminated string.
    let words = library.nvmlErrorString.as_ref().ok().map(|function| unsafe { function(status) });
    // SAFETY: as above, and it is not null.
    let words = words.filter(|words| !words.is_null()).map(|words| unsafe { CStr::from_ptr(words) }.to_string_lossy());
    DeviceError(format!("NVML error {status}: {}", words.unwrap_or("no description".into())))
}
