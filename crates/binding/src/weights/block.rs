//! Handing a block of memory to PyTorch or NumPy without copying it.
//!
//! The stable ABI of Python 3.10 has no buffer protocol. DLPack and NumPy's array interface need none, and DLPack makes
//! a shaped tensor in one call, which is most of the cost of a small one.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// The capsule's name until a consumer takes the tensor, which it marks by renaming it.
const UNUSED: &CStr = c"dltensor";
const CPU: i32 = 1;

/// DLPack's `DLManagedTensor` with its inner structs spelled out, and then what it points to.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    lengths: Vec<i64>,
    block: Arc<memwarden_weights::Block>,
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it came from `Box::into_raw`, and DLPack has its one owner call this once.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, which owns a `Managed` for as long as it has its first name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}

#[pyclass(frozen, module = "memwarden._native")]
pub struct Block(pub Arc<memwarden_weights::Block>);

#[pymethods]
impl Block {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (interface, bytes) = (PyDict::new(py), self.0.bytes());
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (bytes.len(),))?;
        interface.set_item("data", (bytes.expose_provenance(), false))?;
        Ok(interface)
    }

    /// A DLPack capsule of the whole block, with elements of that type code and width.
    fn capsule<'py>(&self, py: Python<'py>, code: u8, bits: u8, mut lengths: Vec<i64>) -> PyResult<Bound<'py, PyAny>> {
        let bytes = self.0.bytes();
        let needed = lengths.iter().try_fold(usize::from(bits / 8), |size, &n| size.checked_mul(n.try_into().ok()?));
        if needed != Some(bytes.len()) {
            return Err(PyValueError::new_err(format!("the shape {lengths:?} does not fit {} bytes", bytes.len())));
        }
        let managed = Box::into_raw(Box::new(Managed {
            data: bytes.cast(),
            device: [CPU, 0],
            ndim: lengths.len() as i32,
            code,
            bits,
            lanes: 1,
            shape: lengths.as_mut_ptr(),
            strides: null_mut(),
            byte_offset: 0,
            context: null_mut(),
            deleter: delete,
            lengths,
            block: Arc::clone(&self.0),
        }));
        // SAFETY: the capsule takes over `managed`; if there is no capsule, nothing else has seen it.
        unsafe {
            let capsule = ffi::PyCapsule_New(managed.cast(), UNUSED.as_ptr(), Some(delete_if_unused));
            Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(managed))
        }
    }
}
