//! One rank's side of a communicator. Ranks that run together meet through files.

use super::buffers::{Buffers, Connection};
use crate::accounts::{self, Estimate};
use crate::context_memory::Part;
use crate::export::{Status, refusal};
use crate::machine::MACHINE;
use crate::memory::MAX_COPY_BYTES;
use crate::rehearsal::values;
use crate::{context, graphs};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const CUDA_ERROR: Status = 1;
pub const SYSTEM_ERROR: Status = 2;
pub const INVALID_USAGE: Status = 5;
const POLL: Duration = Duration::from_micros(300);
/// By `ncclDataType_t`: 8-, 32- and 64-bit integers, each signed and not, then half, float, double and bfloat16.
const ELEMENT_BYTES: [usize; 10] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2];

pub struct Communicator {
    /// `None` where the other ranks don't run, and are taken to send what this one does.
    pub directory: Option<PathBuf>,
    pub card: usize,
    pub rank: usize,
    pub ranks: usize,
    /// Each rank's process, once they have met.
    pub processes: Vec<u32>,
    pub buffers: Buffers,
    collectives: u64,
    /// How many messages have passed from one rank to another.
    pub messages: BTreeMap<(usize, usize), u64>,
}

impl Communicator {
    pub fn open(directory: Option<PathBuf>, card: usize, ranks: usize, rank: usize) -> Result<Box<Self>, Status> {
        let (processes, buffers, messages) = (Vec::new(), Buffers::new(ranks, rank), BTreeMap::new());
        let mut this = Self { directory, card, rank, ranks, processes, buffers, collectives: 0, messages };
        [Part::Kernels, Part::Nccl].iter().try_for_each(|it| context::require(card, *it)).or(Err(CUDA_ERROR))?;
        this.connect([Connection::Channels])?;
        let ids = this.exchange(&std::process::id().to_le_bytes())?;
        this.processes = ids.iter().filter_map(|it| it.first_chunk().copied().map(u32::from_le_bytes)).collect();
        Ok(Box::new(this))
    }

    /// Called before each operation, to charge for any new connections.
    pub fn connect(&mut self, wanted: impl IntoIterator<Item = Connection>) -> Result<(), Status> {
        graphs::count_node();
        let added = self.buffers.connect(wanted);
        (added == Estimate::default() || accounts::charge_once(self.card, added)).then_some(()).ok_or(CUDA_ERROR)
    }

    pub fn connect_to_all(&mut self) -> Result<(), Status> {
        self.connect((0..self.ranks).flat_map(|peer| [Connection::Send(peer), Connection::Receive(peer)]))
    }

    pub fn join(id: u64, ranks: usize, rank: usize) -> Result<Box<Self>, Status> {
        if MACHINE.is_rehearsal {
            return Self::open(None, context::current()?, ranks, rank);
        }
        let directory = MACHINE.directory.join(format!("communicator-{id:x}"));
        std::fs::create_dir_all(&directory).map_err(|_| SYSTEM_ERROR)?;
        let mut this = Self::open(Some(directory), context::current()?, ranks, rank)?;
        let mut cards = this.exchange(&this.card.to_le_bytes())?;
        cards.sort();
        cards.dedup();
        if cards.len() < ranks {
            return Err(refusal("NCCL ranks that share a device, which real NCCL refuses too", INVALID_USAGE));
        }
        Ok(this)
    }

    /// The ranks of one colour, in the order of their keys. A negative colour joins none.
    pub fn split(&mut self, colour: c_int, key: c_int) -> Result<Option<Box<Self>>, Status> {
        let own = [colour.to_be_bytes(), key.to_be_bytes()].concat();
        let all = self.exchange(&own)?.into_iter().zip(0..);
        let mut members: Vec<(Vec<u8>, usize)> = all.filter(|(theirs, _)| theirs[..4] == own[..4]).collect();
        members.sort();
        let Some(rank) = members.iter().position(|it| it.1 == self.rank).filter(|_| colour >= 0) else {
            return Ok(None);
        };
        let directory = self.directory.as_ref().map(|it| it.join(format!("split-{}-{colour}", self.collectives)));
        directory.iter().try_for_each(std::fs::create_dir_all).map_err(|_| SYSTEM_ERROR)?;
        Self::open(directory, self.card, members.len(), rank).map(Some)
    }

    /// Every rank's bytes.
    fn exchange(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>, Status> {
        let Some(directory) = &self.directory else { return Ok(vec![own.to_vec(); self.ranks]) };
        self.collectives += 1;
        let path = |number: u64, rank: usize| directory.join(format!("{number}-{rank}"));
        let draft = path(0, self.rank);
        let written =
            std::fs::write(&draft, own).and_then(|()| std::fs::rename(draft, path(self.collectives, self.rank)));
        written.map_err(|_| SYSTEM_ERROR)?;
        let from = |rank| wait_for(&path(self.collectives, rank), self.processes.get(rank).copied());
        let all = (0..self.ranks).map(from).collect();
        // Every rank has reached this collective, so the previous one's file is no longer needed.
        let _ = std::fs::remove_file(path(self.collectives - 1, self.rank));
        all
    }

    /// `combine` makes this rank's result from what all have sent.
    pub fn collect(
        &mut self,
        (from, to): (*const u8, *mut u8),
        bytes: usize,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Vec<u8>,
    ) -> Result<(), Status> {
        let is_copied = !from.is_null() && !to.is_null() && (1..=MAX_COPY_BYTES).contains(&bytes);
        values::pass_on(from as usize, to as usize, is_copied);
        if !is_copied {
            return self.exchange(&[]).map(drop);
        }
        // SAFETY: the caller's buffers have the sizes that the collective implies.
        unsafe {
            let result = combine(self.exchange(std::slice::from_raw_parts(from, bytes))?);
            to.copy_from(result.as_ptr(), result.len());
        }
        Ok(())
    }
}

pub fn bytes(count: usize, kind: usize) -> usize {
    count * ELEMENT_BYTES.get(kind).copied().unwrap_or(1)
}

/// Reads another rank's file, waiting for it if need be. Like NCCL, it has no timeout, and waits while that rank lives.
pub fn wait_for(file: &Path, writer: Option<u32>) -> Result<Vec<u8>, Status> {
    loop {
        let may_come = writer.is_none_or(accounts::is_alive);
        match std::fs::read(file) {
            Err(_) if may_come && file.parent().is_some_and(Path::exists) => std::thread::sleep(POLL),
            result => return result.map_err(|_| SYSTEM_ERROR),
        }
    }
}
