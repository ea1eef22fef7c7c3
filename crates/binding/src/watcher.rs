//! Starting or joining the node's watcher, for a job that has no supervisor.

use memwarden_judge::common::size::parse_size;
use memwarden_sensors::job_root;
use memwarden_watch::protocol::{Control, Launch, VERSION};
use memwarden_watch::{Link, client};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use std::ffi::OsString;
use std::path::PathBuf;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(is_supervised, module)?)?;
    module.add_function(wrap_pyfunction!(whole_saves, module)?)?;
    module.add_function(wrap_pyfunction!(join_watcher, module)?)?;
    module.add_function(wrap_pyfunction!(leave_watcher, module)?)
}

/// Whether `memwarden run` started this process, with an agent or without.
#[pyfunction]
fn is_supervised() -> bool {
    memwarden_sensors::is_supervised(std::process::id())
}

/// Newest first.
#[pyfunction]
fn whole_saves(home: PathBuf) -> Vec<OsString> {
    memwarden_watch::saves::list(&home).0.into_iter().map(|save| save.directory.into()).collect()
}

#[derive(FromPyObject)]
struct Settings {
    job: String,
    command: Vec<String>,
    threshold: f64,
    out: Option<PathBuf>,
    ray_threshold: Option<f64>,
    warns_of_devices: bool,
}

/// Gives the directory in which the watcher listens. The first process to join a job decides its settings.
#[pyfunction]
fn join_watcher(py: Python<'_>, executable: PathBuf, settings: Settings, limit: Option<&str>) -> PyResult<OsString> {
    let limit = limit.map(parse_size).transpose();
    let limit = limit.map_err(|error| PyValueError::new_err(format!("MEMWARDEN_LIMIT: {error}")))?;
    let Settings { job, command, threshold, out, ray_threshold, warns_of_devices } = settings;
    let (version, directory, root) = (VERSION, Link::directory_for(&job)?, job_root(std::process::id()));
    let launch = Launch { version, directory, root, command, threshold, limit, out, ray_threshold, warns_of_devices };
    // The spawn holds the GIL, so that no other thread changes the environment while it is copied.
    let watcher = py.detach(|| client::join(&launch, || Python::attach(|_| client::spawn(&executable))));
    let watcher = watcher.map_err(|error| PyOSError::new_err(format!("{}: {error}", executable.display())))?;
    // Under Yama, only an ancestor may read a process's stacks, unless the process names another.
    // SAFETY: the call takes integers.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(watcher), 0, 0, 0) };
    Ok(launch.directory.into())
}

/// For the last process to leave, this waits until the recording is complete. It ignores a watcher that has gone.
#[pyfunction]
fn leave_watcher(py: Python<'_>, directory: PathBuf, completed: bool) {
    let _ = py.detach(|| client::exchange(&directory, &Control::Leave { pid: std::process::id(), completed }));
}
