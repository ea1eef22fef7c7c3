//! A recording's report, for notebooks.

use memwarden_views::{page, text};
use memwarden_watch::recording::{self, Recordings};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::path::PathBuf;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(new_recording_directory, module)?)?;
    module.add_function(wrap_pyfunction!(render_report, module)?)
}

/// A path for a new recording in the default directory, where `memwarden report` looks when given no argument.
#[pyfunction]
fn new_recording_directory() -> PathBuf {
    recording::default_home().join(recording::new_name("notebook"))
}

/// As text, and as HTML to put in another page.
#[pyfunction]
fn render_report(py: Python<'_>, directories: Vec<PathBuf>) -> PyResult<(String, String)> {
    let render = || {
        let recordings = Recordings::read(&directories)?;
        recordings.job().map(|job| (text::report(&job), page::framed(&job)))
    };
    py.detach(render).map_err(|error| PyValueError::new_err(error.to_string()))
}
