//! Host and device readings.

#[cfg(target_os = "linux")]
use crate::declared::DeclaredPool;
use memwarden_sensors::{CpuMeter, Devices, Host, Reading};
use pyo3::prelude::*;
use pyo3::{intern, types::PyDict};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Limits are read again after this long, since a process can be moved to another cgroup and a limit can change.
const LIMITS_LAST: Duration = Duration::from_secs(2);

struct OpenHost {
    host: Host,
    #[cfg(target_os = "linux")]
    declared: Option<DeclaredPool>,
    pid: u32,
    at: Instant,
}

// These are locked only while the GIL is held, so no fork from Python can find them locked.
static HOST: Mutex<Option<OpenHost>> = Mutex::new(None);
static CPU: Mutex<Option<CpuMeter>> = Mutex::new(None);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    *CPU.lock().unwrap_or_else(PoisonError::into_inner) = Some(CpuMeter::start());
    module.add_function(wrap_pyfunction!(get_ram_usage, module)?)?;
    module.add_function(wrap_pyfunction!(cpu_percent, module)?)?;
    module.add_function(wrap_pyfunction!(trim_heap, module)?)?;
    module.add_class::<Gpus>()
}

/// Reads the host's memory against the true limit, which may be a declared one.
pub fn read_host(py: Python<'_>) -> Option<Reading> {
    let kernels = read_kernels_pool(py)?;
    #[cfg(target_os = "linux")]
    if let Some(declared) = &mut HOST.lock().unwrap_or_else(PoisonError::into_inner).as_mut()?.declared {
        return declared.reading(&kernels).or(Some(kernels));
    }
    Some(kernels)
}

pub fn read_kernels_pool(_held: Python<'_>) -> Option<Reading> {
    let mut open = HOST.lock().unwrap_or_else(PoisonError::into_inner);
    let pid = std::process::id();
    // A forked child may have closed the inherited descriptors and reused their numbers: never touch them.
    std::mem::forget(open.take_if(|open| open.pid != pid));
    if open.as_ref().is_none_or(|open| open.at.elapsed() > LIMITS_LAST) {
        *open = Some(OpenHost {
            host: Host::open().ok()?,
            #[cfg(target_os = "linux")]
            declared: DeclaredPool::refresh(open.take().and_then(|open| open.declared)),
            pid,
            at: Instant::now(),
        });
    }
    open.as_mut()?.host.read().ok().filter(|reading| reading.limit_bytes > 0)
}

/// Host memory in use against the true limit, file cache left out; None if unreadable.
#[pyfunction]
fn get_ram_usage(py: Python<'_>) -> PyResult<Option<Bound<'_, PyDict>>> {
    let Some(Reading { used_bytes, limit_bytes, .. }) = read_host(py) else { return Ok(None) };
    let usage = PyDict::new(py);
    usage.set_item(intern!(py, "ratio"), used_bytes as f64 / limit_bytes as f64)?;
    usage.set_item(intern!(py, "used"), used_bytes)?;
    usage.set_item(intern!(py, "total"), limit_bytes)?;
    Ok(Some(usage))
}

#[pyfunction]
fn cpu_percent() -> Option<f64> {
    CPU.lock().unwrap_or_else(PoisonError::into_inner).as_mut()?.percent()
}

/// Returns the C heap's free pages to the system, where the C library can.
#[pyfunction]
fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and locks each arena itself.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The GPUs that the driver shows to this process.
#[pyclass(frozen, module = "memwarden._native")]
pub struct Gpus(pub Devices);

#[pymethods]
impl Gpus {
    #[new]
    fn new(py: Python<'_>, environment: std::collections::HashMap<String, String>) -> Self {
        Self(py.detach(|| Devices::open_under("/".as_ref(), &|name| environment.get(name).cloned())))
    }

    fn __len__(&self) -> usize {
        self.0.visible.len()
    }

    /// A device's used and total bytes.
    fn read(&self, py: Python<'_>, index: usize, uuid: &str) -> Option<(u64, u64)> {
        py.detach(|| self.0.find(index, uuid)?.read().ok()).map(|reading| (reading.used_bytes, reading.limit_bytes))
    }
}
