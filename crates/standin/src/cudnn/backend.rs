//! The functions of cuDNN's graph interface.

use super::descriptors::*;
use super::{engines, planner};
use crate::export::{Out, Status, handle, put};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard};

const BAD_PARAMETER: Status = 2000;

fn descriptors() -> MutexGuard<'static, BTreeMap<usize, Arc<Descriptor>>> {
    static ALL: Mutex<BTreeMap<usize, Arc<Descriptor>>> = Mutex::new(BTreeMap::new());
    ALL.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn find(id: usize) -> Result<Arc<Descriptor>, Status> {
    descriptors().get(&id).cloned().ok_or(BAD_PARAMETER)
}

fn edit(id: usize, change: impl FnOnce(&mut Descriptor)) -> Result<(), Status> {
    descriptors().get_mut(&id).map(|it| change(Arc::make_mut(it))).ok_or(BAD_PARAMETER)
}

/// Writes as many elements as the caller has room for.
fn give<T: Copy>(all: &[T], room: i64, count: Out<i64>, out: *mut u8) -> Result<(), Status> {
    let given = if room > 0 && !out.is_null() { all.len().min(room as usize) } else { 0 };
    // SAFETY: the caller has room for that many elements of the type that it named.
    all[..given].iter().enumerate().for_each(|(at, it)| unsafe { out.cast::<T>().add(at).write_unaligned(*it) });
    put(count, if given > 0 { given } else { all.len() } as i64)
}

// The real cuDNN also calls these while the planner queries it. Those calls are forwarded to its own functions.
export!(
    fn cudnnBackendCreateDescriptor(kind: c_int, out: Out<usize>) {
        if let Some(real) = planner::caller() {
            return Err((real.create)(kind, out));
        }
        let id = handle();
        descriptors().insert(id, Arc::new(Descriptor { kind, ..Descriptor::default() }));
        put(out, id)
    }
    fn cudnnBackendDestroyDescriptor(id: usize) {
        if let Some(real) = planner::caller() {
            return Err((real.destroy)(id));
        }
        descriptors().remove(&id);
        Ok(())
    }
    fn cudnnBackendSetAttribute(id: usize, name: c_int, kind: c_int, count: usize, elements: *const u8) {
        if let Some(real) = planner::caller() {
            return Err((real.set)(id, name, kind, count, elements));
        }
        if kind == HANDLE || elements.is_null() {
            return Ok(());
        }
        // SAFETY: the caller has that many elements of the type that it named.
        let bytes = unsafe { std::slice::from_raw_parts(elements, count * element_bytes(kind)) };
        let value = if kind == DESCRIPTOR {
            let ids = bytes.as_chunks().0.iter().map(|it| usize::from_ne_bytes(*it));
            Value::Descriptors(ids.filter_map(|it| find(it).ok()).collect())
        } else {
            Value::Plain { kind, count, bytes: bytes.to_vec() }
        };
        edit(id, |it| it.attributes.push((name, value)))
    }
    fn cudnnBackendFinalize(id: usize) {
        if let Some(real) = planner::caller() {
            return Err((real.finalize)(id));
        }
        let this = find(id)?;
        let engines = match (this.children(HEURISTIC_GRAPH), this.children(PLAN_CONFIGURATION)) {
            ([graph], _) => {
                engines::for_graph(graph, this.numbers(HEURISTIC_MODE).first().map_or(0, |it| *it as c_int))
            }
            (_, [configuration]) => configuration.engines.clone(),
            _ => return Ok(()),
        };
        edit(id, |it| it.engines = engines)
    }
    fn cudnnBackendGetAttribute(id: usize, name: c_int, kind: c_int, room: i64, count: Out<i64>, out: *mut u8) {
        if let Some(real) = planner::caller() {
            return Err((real.get)(id, name, kind, room, count, out));
        }
        let this = find(id)?;
        let engine = this.engines.first().cloned().unwrap_or_default();
        match (name, kind) {
            // The caller has made the descriptors that are to take the results.
            (HEURISTIC_RESULTS | CONFIGURATION_ENGINE, _) => {
                let engines = if name == HEURISTIC_RESULTS { this.engines.clone() } else { vec![engine] };
                let given = engines.len().min(room.max(0) as usize);
                for (at, engine) in engines.iter().enumerate().take(given) {
                    // SAFETY: the caller has that many descriptors there.
                    edit(unsafe { out.cast::<usize>().add(at).read() }, |it| it.engines = vec![engine.clone()])?;
                }
                put(count, if given > 0 { given } else { engines.len() } as i64)
            }
            (PLAN_WORKSPACE | CONFIGURATION_WORKSPACE, _) => give(&[engine.workspace_bytes], room, count, out),
            (ENGINE_INDEX, _) => give(&[engine.index], room, count, out),
            (ENGINE_NOTES, _) => give(&engine.notes, room, count, out),
            (_, INT64) => give(&[i64::from(name == ENGINE_COUNT)], room, count, out),
            // PyTorch's attention skips an engine that does not report its shared memory.
            (_, INT32) => give(&[0i32], room, count, out),
            _ => put(count, 0),
        }
    }
);
