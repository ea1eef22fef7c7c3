//! The safetensors reader, for `memwarden._weights`.

mod block;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use memwarden_weights::{self as weights, Budget, Conversion, Dtype, Error, Part, Usage};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use block::Block;

/// How long Ctrl+C may go unnoticed.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Block>()?;
    module.add_class::<Checkpoint>()?;
    module.add_class::<Filler>()?;
    module.add_class::<Meter>()?;
    module.add_class::<Stream>()?;
    module.add_function(wrap_pyfunction!(converts, module)?)
}

fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Io { cause, .. } => io::Error::new(cause.kind(), message).into(),
        Error::Refused { .. } => PyValueError::new_err(message),
        Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        Error::Unavailable(_) => PyRuntimeError::new_err(message),
    }
}

fn dtype(name: &str) -> PyResult<Dtype> {
    weights::dtype_named(name).ok_or_else(|| PyValueError::new_err(format!("{name} is not a safetensors dtype")))
}

fn budget(size: Option<&str>) -> PyResult<Budget> {
    let Some(size) = size else { return Budget::from_headroom().map_err(raise) };
    memwarden_judge::common::size::parse_size(size)
        .map(Budget::of)
        .map_err(|why| PyValueError::new_err(format!("budget {why}")))
}

fn figures(Usage { held, peak, read }: Usage) -> (u64, u64, u64) {
    (held, peak, read)
}

/// Repeats `wait` without the GIL until it succeeds or a signal handler raises.
fn interruptibly(py: Python<'_>, mut wait: impl FnMut(Duration) -> weights::Result<bool> + Send) -> PyResult<()> {
    while !py.detach(|| wait(SIGNAL_CHECK_INTERVAL)).map_err(raise)? {
        py.check_signals()?;
    }
    Ok(())
}

#[pyfunction]
fn converts(source: &str, target: &str) -> PyResult<bool> {
    Ok(weights::converts(dtype(source)?, dtype(target)?))
}

#[pyclass(module = "memwarden._native")]
struct Checkpoint(Arc<weights::Checkpoint>);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Ok(Self(Arc::new(py.detach(|| weights::Checkpoint::open(&path)).map_err(raise)?)))
    }

    fn __len__(&self) -> usize {
        self.0.tensors().len()
    }

    /// A tensor's name, dtype, shape and bytes.
    fn describe<'py>(&self, py: Python<'py>, number: usize) -> PyResult<(&str, String, Bound<'py, PyTuple>, u64)> {
        let tensor = self.0.tensor(number);
        Ok((tensor.name, tensor.dtype.to_string(), PyTuple::new(py, tensor.shape)?, tensor.bytes))
    }

    /// Each dtype that will come out when converting `to` one, with the name of a tensor that has it.
    fn dtypes(&self, to: Option<&str>) -> PyResult<BTreeMap<String, &str>> {
        let conversion = Conversion { to: to.map(dtype).transpose()? };
        let mut found = BTreeMap::new();
        for tensor in self.0.tensors() {
            found.entry(conversion.result(tensor.dtype)).or_insert(tensor.name);
        }
        Ok(found.into_iter().map(|(dtype, name)| (dtype.to_string(), name)).collect())
    }

    fn choose(&mut self, names: Vec<String>) -> PyResult<()> {
        let checkpoint = Arc::get_mut(&mut self.0).ok_or_else(|| PyRuntimeError::new_err("reading has begun"))?;
        checkpoint.choose(&names).map_err(raise)
    }

    fn identical(&self, py: Python<'_>, one: usize, other: usize) -> PyResult<bool> {
        py.detach(|| self.0.identical(one, other)).map_err(raise)
    }
}

type Item<'py> = (Bound<'py, PyAny>, String, Bound<'py, PyTuple>, u64, Block);

#[pyclass(module = "memwarden._native")]
struct Stream {
    stream: weights::Stream,
    checkpoint: Arc<weights::Checkpoint>,
}

#[pymethods]
impl Stream {
    #[new]
    fn new(checkpoint: &Checkpoint, size: Option<&str>, to: Option<&str>, stages: bool) -> PyResult<Self> {
        let conversion = Conversion { to: to.map(dtype).transpose()? };
        let stream = weights::Stream::new(Arc::clone(&checkpoint.0), &budget(size)?, conversion, stages);
        Ok(Self { stream: stream.map_err(raise)?, checkpoint: Arc::clone(&checkpoint.0) })
    }

    /// The next tensor's name, dtype, shape, elements and memory.
    fn take<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Item<'py>>> {
        // Keep the GIL if the tensor is ready. Taking it back would mean waiting for every other busy thread.
        if !self.stream.wait(Duration::ZERO).map_err(raise)? {
            interruptibly(py, |timeout| self.stream.wait(timeout))?;
        }
        let Some(loaded) = self.stream.take() else { return Ok(None) };
        let tensor = self.checkpoint.tensor(loaded.number);
        let (name, shape) = (tensor.name.into_pyobject(py)?.into_any(), PyTuple::new(py, tensor.shape)?);
        Ok(Some((name, loaded.dtype.to_string(), shape, tensor.elements(), Block(Arc::new(loaded.block)))))
    }

    fn usage(&self) -> (u64, u64, u64) {
        figures(self.stream.usage())
    }

    fn close(&mut self, py: Python<'_>) {
        py.detach(|| self.stream.close());
    }
}

/// A tensor's number, its first element to read, the dtype to arrive as, and the target's address and length.
type Span = (usize, u64, String, usize, usize);

#[pyclass(module = "memwarden._native")]
struct Filler {
    // This field is dropped first, so that its threads stop before the owners of their targets are released.
    filler: weights::Filler,
    owners: Vec<Py<PyAny>>,
}

#[pymethods]
impl Filler {
    #[new]
    fn new(checkpoint: &Checkpoint, size: Option<&str>, total_bytes: u64) -> PyResult<Self> {
        let filler = weights::Filler::new(Arc::clone(&checkpoint.0), &budget(size)?, total_bytes).map_err(raise)?;
        Ok(Self { filler, owners: Vec::new() })
    }

    fn allocate(&mut self, nbytes: u64) -> PyResult<Block> {
        Ok(Block(Arc::new(self.filler.allocate(nbytes).map_err(raise)?)))
    }

    fn stages(&self) -> (u64, u64) {
        self.filler.stages()
    }

    /// `owner` must keep the memory of every span alive and in place.
    fn start(&mut self, spans: Vec<Span>, owner: Py<PyAny>) -> PyResult<u64> {
        if !self.owners.iter().any(|known| known.is(&owner)) {
            self.owners.push(owner);
        }
        let part = |(tensor, first_element, name, address, len): Span| {
            let target = std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), len);
            Ok(Part { tensor, first_element, dtype: dtype(&name)?, target })
        };
        let parts = spans.into_iter().map(part).collect::<PyResult<Vec<_>>>()?;
        // SAFETY: the only caller, `load_into`, passes spans of tensors that `owner` holds, and it outlives the readers.
        unsafe { self.filler.start(parts) }.map_err(raise)
    }

    fn wait(&mut self, py: Python<'_>, ticket: u64) -> PyResult<()> {
        interruptibly(py, |timeout| self.filler.wait(ticket, timeout))
    }

    fn usage(&self) -> (u64, u64, u64) {
        figures(self.filler.usage())
    }

    fn close(&mut self, py: Python<'_>) {
        py.detach(|| self.filler.close());
        self.owners.clear();
    }
}

#[pyclass(module = "memwarden._native")]
struct Meter(weights::Meter);

#[pymethods]
impl Meter {
    #[new]
    fn new() -> Self {
        Self(weights::Meter::start())
    }

    fn stop(&mut self) -> Option<u64> {
        self.0.stop()
    }
}
