//! The tensors of a checkpoint, known from its headers alone.

use std::path::{Path, PathBuf};

use safetensors::Dtype;

use crate::error::{Error, Result, quoted};
use crate::locate::{Located, cached, locate};
use crate::shard::Shard;

/// Checked headers. Tensors are numbered in the order in which they lie on disk.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    pub(crate) shards: Vec<Shard>,
    /// Each tensor's shard, and its entry there.
    places: Vec<(u32, u32)>,
}

#[derive(Debug, Clone, Copy)]
pub struct Tensor<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [u64],
    pub bytes: u64,
    pub(crate) shard: usize,
    pub(crate) offset: u64,
}

impl Tensor<'_> {
    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// Its size once converted.
    pub(crate) fn bytes_as(&self, dtype: Dtype) -> u64 {
        if dtype == self.dtype { self.bytes } else { self.elements().saturating_mul(dtype.bitsize() as u64 / 8) }
    }
}

impl Checkpoint {
    /// Opens a safetensors file, an index of shards, or a directory with either.
    pub fn open(path: &Path) -> Result<Self> {
        if cfg!(target_endian = "big") {
            return Err(Error::refused(path, "big-endian machines are not supported"));
        }
        // Shards are opened again later, when the working directory may be another.
        let path =
            std::path::absolute(cached(path).as_deref().unwrap_or(path)).map_err(|cause| Error::io(path, cause))?;
        let Located { files, index } = locate(&path)?;
        let shards = files.iter().map(|file| Shard::open(file)).collect::<Result<Vec<_>>>()?;
        let mut places = Vec::with_capacity(shards.iter().map(|shard| shard.header.entries.len()).sum());
        let mut index =
            index.map(|(path, shard_of)| (path, shard_of.into_iter().map(|(k, v)| (k, v, false)).collect::<Vec<_>>()));
        for (number, Shard { header, .. }) in shards.iter().enumerate() {
            for (at, entry) in header.entries.iter().enumerate() {
                // A tensor that the index leaves out is still loaded, as transformers does. A stale copy is not.
                if let Some((_, shard_of)) = &mut index
                    && let Ok(found) = shard_of.binary_search_by(|(name, ..)| name.as_str().cmp(header.name(entry)))
                {
                    let (_, shard, seen) = &mut shard_of[found];
                    if *shard != number {
                        continue;
                    }
                    *seen = true;
                }
                places.push((number as u32, at as u32));
            }
        }
        if let Some((index, shard_of)) = index
            && let Some((name, shard, _)) = shard_of.iter().find(|(.., seen)| !seen)
        {
            let (name, shard) = (quoted(name), files[*shard].display());
            return Err(Error::refused(&index, format!("it puts tensor {name} in {shard}, which has no such tensor")));
        }
        let checkpoint = Self { path, shards, places };
        checkpoint.check_names_differ()?;
        Ok(checkpoint)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn files(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.shards.iter().map(|shard| shard.path.as_path())
    }

    pub fn tensors(&self) -> impl ExactSizeIterator<Item = Tensor<'_>> {
        (0..self.places.len()).map(|number| self.tensor(number))
    }

    /// # Panics
    /// If there is no tensor of that number.
    pub fn tensor(&self, number: usize) -> Tensor<'_> {
        let (shard, at) = self.places[number];
        let Shard { header, data_start, .. } = &self.shards[shard as usize];
        let entry = &header.entries[at as usize];
        Tensor {
            name: header.name(entry),
            dtype: entry.dtype,
            shape: header.shape(entry),
            bytes: entry.data.end - entry.data.start,
            shard: shard as usize,
            offset: data_start + entry.data.start,
        }
    }

    /// Forgets every tensor but those named, and numbers the rest afresh.
    pub fn choose(&mut self, names: &[String]) -> Result<()> {
        let mut absent: std::collections::HashSet<_> = names.iter().map(String::as_str).collect();
        let chosen = self.tensors().zip(&self.places).filter(|(tensor, _)| absent.remove(tensor.name));
        let places = chosen.map(|(_, place)| *place).collect();
        if let Some(name) = names.iter().find(|name| absent.contains(name.as_str())) {
            let more = if absent.len() > 1 {
                format!(", and lacks {} more of the names given", absent.len() - 1)
            } else {
                String::new()
            };
            return Err(Error::refused(&self.path, format!("it has no tensor {}{more}", quoted(name))));
        }
        self.places = places;
        Ok(())
    }

    /// Whether two tensors are the same bit for bit. It reads them a little at a time, up to the first difference.
    pub fn identical(&self, one: usize, other: usize) -> Result<bool> {
        // Two of these fit in half of the smallest budget.
        const STEP: u64 = 32 << 10;
        let pair = [self.tensor(one), self.tensor(other)];
        if (pair[0].dtype, pair[0].shape) != (pair[1].dtype, pair[1].shape) {
            return Ok(false);
        }
        let files = [self.shards[pair[0].shard].reopen()?, self.shards[pair[1].shard].reopen()?];
        let mut buffers = [Vec::new(), Vec::new()];
        for at in (0..pair[0].bytes).step_by(STEP as usize) {
            for ((tensor, file), buffer) in pair.iter().zip(&files).zip(&mut buffers) {
                buffer.resize(STEP.min(tensor.bytes - at) as usize, 0);
                self.shards[tensor.shard].read(file, buffer, tensor.offset + at)?;
            }
            if buffers[0] != buffers[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The memory that this value holds.
    pub(crate) fn table_bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.header.table_bytes()).sum::<u64>() + size_of_val(&self.places[..]) as u64
    }

    fn check_names_differ(&self) -> Result<()> {
        let tensor = |number: u32| self.tensor(number as usize);
        let mut order: Vec<u32> = (0..self.places.len() as u32).collect();
        order.sort_by_key(|&number| tensor(number).name);
        let mut pairs = order.windows(2).map(|pair| (tensor(pair[0]), tensor(pair[1])));
        let Some((one, other)) = pairs.find(|(one, other)| one.name == other.name) else { return Ok(()) };
        let cause = if one.shard == other.shard {
            "appears twice in its header".to_owned()
        } else {
            format!("is also in {}: name the one file or index to load", self.shards[other.shard].path.display())
        };
        Err(Error::refused(&self.shards[one.shard].path, format!("tensor {} {cause}", quoted(one.name))))
    }
}
