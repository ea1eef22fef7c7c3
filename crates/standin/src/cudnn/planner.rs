//! Asking the job's own cuDNN for its engines. From version 9.8 it can plan from a description of a device.

use super::descriptors::*;
use crate::export::{Out, Status};
use crate::machine::{IS_HIDDEN, MACHINE};
use crate::{context, properties, system};
use std::ffi::c_int;
use std::sync::LazyLock;

const MIN_VERSION: usize = 9_08_00;
const DEVICE: c_int = 38;
const DEVICE_JSON: c_int = 2702;
const HEURISTIC_DEVICE: c_int = 204;
const MAX_NOTES: usize = 16;

pub struct Cudnn {
    pub create: extern "C" fn(c_int, Out<usize>) -> Status,
    pub destroy: extern "C" fn(usize) -> Status,
    pub set: extern "C" fn(usize, c_int, c_int, usize, *const u8) -> Status,
    pub finalize: extern "C" fn(usize) -> Status,
    pub get: extern "C" fn(usize, c_int, c_int, i64, Out<i64>, *mut u8) -> Status,
}

// SAFETY: each name is that of a function of cuDNN's with this signature.
static REAL: LazyLock<Option<Cudnn>> = LazyLock::new(|| unsafe {
    let library = c"libcudnn.so.9";
    let version: extern "C" fn() -> usize = system::function(library, c"cudnnGetVersion")?;
    (version() >= MIN_VERSION).then_some(Cudnn {
        create: system::function(library, c"cudnnBackendCreateDescriptor")?,
        destroy: system::function(library, c"cudnnBackendDestroyDescriptor")?,
        set: system::function(library, c"cudnnBackendSetAttribute")?,
        finalize: system::function(library, c"cudnnBackendFinalize")?,
        get: system::function(library, c"cudnnBackendGetAttribute")?,
    })
});

/// The real cuDNN, if this thread is inside it.
pub fn caller() -> Option<&'static Cudnn> {
    IS_HIDDEN.get().then(|| REAL.as_ref()).flatten()
}

fn device_json() -> String {
    let attribute = |number| properties::value_of(number, 0);
    let members = [
        ("deviceVer", MACHINE.capability * 10),
        ("driverVer", context::DRIVER_VERSION),
        ("multiProcessorCount", MACHINE.multiprocessors),
        ("maxThreadsPerBlock", attribute(1)),
        ("maxSharedMemoryPerBlock", attribute(8)),
        ("warpSize", attribute(10)),
        ("regsPerBlock", attribute(12)),
        ("smClockRateKHz", attribute(13)),
        ("memClockRateKHz", attribute(36)),
        ("memoryBusWidth", attribute(37)),
        ("l2CacheSize", attribute(38)),
        ("maxThreadsPerSM", attribute(39)),
        ("maxRegistersPerSM", attribute(82)),
        ("supportCoopLaunch", attribute(95)),
        ("maxSharedMemoryPerBlockOptin", attribute(97)),
        ("maxCtasPerSM", attribute(106)),
        ("reservedSharedMemoryPerBlock", attribute(111)),
        ("oversizedSharedMemoryPerBlock", 0),
        ("pciDeviceId", 0),
        ("isTccDriver", 0),
        ("cudaDeviceId", 0),
    ];
    let members: String = members.iter().map(|(name, value)| format!("\"{name}\":{value},")).collect();
    let (block, grid) = ([2, 3, 4].map(attribute), [5, 6, 7].map(attribute));
    let sizes = format!("\"maxBlockSize\":{block:?},\"maxGridSize\":{grid:?},\"totalGlobalMem\":{}", MACHINE.bytes);
    format!("{{{members}{sizes},\"deviceName\":{:?}}}", MACHINE.name)
}

/// One question to the real cuDNN. It owns the descriptors that were made for it.
struct Query {
    real: &'static Cudnn,
    made: Vec<usize>,
}

impl Drop for Query {
    fn drop(&mut self) {
        self.made.iter().rev().for_each(|it| _ = (self.real.destroy)(*it));
        IS_HIDDEN.set(false);
    }
}

fn succeeded(status: Status) -> Option<()> {
    (status == 0).then_some(())
}

impl Query {
    fn create(&mut self, kind: c_int) -> Option<usize> {
        let mut id = 0;
        succeeded((self.real.create)(kind, Some(&mut id)))?;
        self.made.push(id);
        Some(id)
    }

    fn set<T>(&self, id: usize, name: c_int, kind: c_int, elements: &[T]) -> Option<()> {
        succeeded((self.real.set)(id, name, kind, elements.len(), elements.as_ptr().cast()))
    }

    /// Gives the number of elements.
    fn get<T>(&self, id: usize, name: c_int, kind: c_int, room: &mut [T]) -> Option<usize> {
        let (mut count, out) = (0, if room.is_empty() { std::ptr::null_mut() } else { room.as_mut_ptr().cast() });
        succeeded((self.real.get)(id, name, kind, room.len() as i64, Some(&mut count), out)).map(|()| count as usize)
    }

    fn copy(&mut self, descriptor: &Descriptor) -> Option<usize> {
        let id = self.create(descriptor.kind)?;
        for (name, value) in &descriptor.attributes {
            match value {
                Value::Plain { kind, count, bytes } => {
                    succeeded((self.real.set)(id, *name, *kind, *count, bytes.as_ptr()))?;
                }
                Value::Descriptors(children) => {
                    let ids: Vec<_> = children.iter().map(|it| self.copy(it)).collect::<Option<_>>()?;
                    self.set(id, *name, DESCRIPTOR, &ids)?;
                }
            }
        }
        succeeded((self.real.finalize)(id)).map(|()| id)
    }

    fn engine(&mut self, configuration: usize) -> Option<Engine> {
        let (mut workspace, mut engine, mut notes) = ([0u64], [self.create(ENGINE)?], vec![0; MAX_NOTES]);
        self.get(configuration, CONFIGURATION_WORKSPACE, INT64, &mut workspace)?;
        self.get(configuration, CONFIGURATION_ENGINE, DESCRIPTOR, &mut engine)?;
        let mut index = [0];
        self.get(engine[0], ENGINE_INDEX, INT64, &mut index)?;
        let count = self.get(engine[0], ENGINE_NOTES, NOTE, &mut notes)?;
        notes.truncate(count);
        Some(Engine { index: index[0], workspace_bytes: workspace[0], notes })
    }

    fn engines(&mut self, graph: &Descriptor, mode: c_int) -> Option<Vec<Engine>> {
        let (graph, device, heuristic) = (self.copy(graph)?, self.create(DEVICE)?, self.create(HEURISTIC)?);
        self.set(device, DEVICE_JSON, CHARACTER, device_json().as_bytes())?;
        succeeded((self.real.finalize)(device))?;
        self.set(heuristic, HEURISTIC_GRAPH, DESCRIPTOR, &[graph])?;
        self.set(heuristic, HEURISTIC_MODE, HEURISTIC_MODE_TYPE, &[mode])?;
        self.set(heuristic, HEURISTIC_DEVICE, DESCRIPTOR, &[device])?;
        succeeded((self.real.finalize)(heuristic))?;
        let most = self.get::<usize>(heuristic, HEURISTIC_RESULTS, DESCRIPTOR, &mut [])?;
        let mut configurations: Vec<_> = (0..most).map(|_| self.create(CONFIGURATION)).collect::<Option<_>>()?;
        let count = self.get(heuristic, HEURISTIC_RESULTS, DESCRIPTOR, &mut configurations)?;
        Some(configurations.into_iter().take(count).filter_map(|it| self.engine(it)).collect())
    }
}

/// `None` if this cuDNN is too old, or offers nothing without a device.
pub fn ask(graph: &Descriptor, mode: c_int) -> Option<Vec<Engine>> {
    let mut query = Query { real: REAL.as_ref()?, made: Vec::new() };
    IS_HIDDEN.set(true);
    query.engines(graph, mode).filter(|it| !it.is_empty())
}
