//! The step that has the peak, laid out as `torch.cuda.memory._snapshot()` is, for PyTorch's own viewer.

use super::{Lifetime, Trace};
use serde::Serialize;

/// A longer step is cut to this many blocks around its peak. The viewer draws no more.
const MAX_BLOCKS: usize = 15_000;

#[derive(Serialize)]
pub struct Snapshot<'a> {
    /// The allocator's segments are not traced.
    segments: Vec<()>,
    device_traces: Vec<Vec<Entry<'a>>>,
}

/// The integers are signed, since an unsigned one is pickled in over eight bytes, which the viewer can't read.
#[derive(Serialize)]
struct Entry<'a> {
    action: &'static str,
    addr: i64,
    size: i64,
    stream: i32,
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct Frame<'a> {
    filename: &'a str,
    line: i64,
    name: &'a str,
}

impl<'a> Trace<'a> {
    pub fn snapshot(&self) -> Snapshot<'a> {
        let step = self.worst_step();
        let (start, end) =
            (step.start.max(self.peak.saturating_sub(MAX_BLOCKS / 2)), step.end.min(self.peak + MAX_BLOCKS / 2));
        let (first, last) = (self.blocks[start].born, self.blocks[end - 1].born);
        let mut events: Vec<(u64, &str, &Lifetime)> = Vec::new();
        for block in self.blocks[..end].iter().filter(|it| it.freed >= first) {
            events.push((block.born, "alloc", block));
            let frees = ["free_requested", "free_completed"].into_iter().filter(|_| block.freed <= last);
            events.extend(frees.map(|action| (block.freed, action, block)));
        }
        events.sort_by_key(|it| (it.0, it.1 != "alloc"));
        let entry = |(_, action, block): (u64, &'static str, &Lifetime)| {
            let frames = self.site(block).filter(|_| action == "alloc").into_iter().flat_map(|it| &it.frames);
            let frames = frames.map(|(filename, line, name)| Frame { filename, line: (*line).into(), name }).collect();
            Entry { action, addr: block.address as i64, size: block.bytes as i64, stream: 0, frames }
        };
        let mut device_traces: Vec<_> = (0..self.at_peak().card).map(|_| Vec::new()).collect();
        device_traces.push(events.into_iter().map(entry).collect());
        Snapshot { segments: Vec::new(), device_traces }
    }
}
