//! Graph capture, and the calls that ruin one.

use crate::context::fail;
use crate::export::{Out, Status, handle, put};
use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};
use std::thread::ThreadId;

const UNSUPPORTED_IN_CAPTURE: Status = 900;
const INVALIDATED: Status = 901;
const GLOBAL: c_int = 0;
const RELAXED: c_int = 2;

struct Capture {
    stream: usize,
    graph: usize,
    mode: c_int,
    thread: ThreadId,
    is_ruined: bool,
}

thread_local!(static MODE: Cell<c_int> = const { Cell::new(GLOBAL) });

fn captures() -> MutexGuard<'static, Vec<Capture>> {
    static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
    CAPTURES.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn ruin(is_affected: impl Fn(&Capture) -> bool) -> Result<(), Status> {
    let ruined = captures().iter_mut().filter(|it| is_affected(it)).map(|it| it.is_ruined = true).count();
    if ruined == 0 { Ok(()) } else { Err(fail(UNSUPPORTED_IN_CAPTURE)) }
}

/// The graph that is being captured, if any is.
pub fn graph() -> Option<usize> {
    captures().last().map(|it| it.graph)
}

/// Invalidates every capture, as a call that waits for the whole device does.
pub fn forbid() -> Result<(), Status> {
    ruin(|_| true)
}

pub fn forbid_on(stream: usize) -> Result<(), Status> {
    ruin(|capture| capture.stream == stream)
}

/// Invalidates the captures that CUDA would, for a call that it considers potentially unsafe.
pub fn forbid_unless_relaxed() -> Result<(), Status> {
    let is_own = |it: &Capture| it.thread == std::thread::current().id() && it.mode != RELAXED;
    ruin(|it| MODE.get() != RELAXED && (is_own(it) || (it.mode == GLOBAL && MODE.get() == GLOBAL)))
}

fn describe(stream: usize, status: Out<c_int>, id: Out<usize>, graph: Out<usize>) -> Result<(), Status> {
    let captures = captures();
    let Some(capture) = captures.iter().find(|it| it.stream == stream) else { return put(status, 0) };
    put(status, 1 + c_int::from(capture.is_ruined)).and(put(id, capture.graph)).and(put(graph, capture.graph))
}

export!(
    fn cudaStreamBeginCapture(stream: usize, mode: c_int) {
        captures().push(Capture {
            stream,
            graph: handle(),
            mode,
            thread: std::thread::current().id(),
            is_ruined: false,
        });
        Ok(())
    }
    fn cudaStreamEndCapture(stream: usize, out: Out<usize>) {
        let ended = captures().extract_if(.., |it| it.stream == stream).next();
        ended.filter(|it| !it.is_ruined).map_or_else(|| Err(fail(INVALIDATED)), |it| put(out, it.graph))
    }
    fn cudaThreadExchangeStreamCaptureMode(mode: &mut c_int) {
        *mode = MODE.replace(*mode);
        Ok(())
    }
    fn cuStreamIsCapturing(stream: usize, out: Out<c_int>) {
        describe(stream, out, None, None)
    }
    fn cudaStreamIsCapturing(stream: usize, out: Out<c_int>) {
        describe(stream, out, None, None)
    }
    fn cudaStreamGetCaptureInfo_v2(
        stream: usize,
        status: Out<c_int>,
        id: Out<usize>,
        graph: Out<usize>,
        _: usize,
        count: Out<usize>,
    ) {
        describe(stream, status, id, graph).and(put(count, 0))
    }
    fn cudaStreamGetCaptureInfo(
        stream: usize,
        status: Out<c_int>,
        id: Out<usize>,
        graph: Out<usize>,
        _: usize,
        _: usize,
        count: Out<usize>,
    ) {
        describe(stream, status, id, graph).and(put(count, 0))
    }
);
alias! { cuThreadExchangeStreamCaptureMode = cudaThreadExchangeStreamCaptureMode }
