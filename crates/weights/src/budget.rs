//! How much the loader may hold, and the least that it needs.

use memwarden_judge::common::size::format_size;

use crate::cast::Conversion;
use crate::checkpoint::{Checkpoint, Tensor};
use crate::error::{Error, Result, quoted};

/// The smallest buffer through which a tensor is converted.
pub(crate) const MIN_SCRATCH: u64 = 4 << 10;
/// The default budget, as a percentage of free memory. The rest is left for what the job allocates meanwhile.
const DEFAULT_PERCENT: u128 = 80;

/// Where launchers put the number of ranks on this node. Slurm's may read `4(x2),3`.
const RANK_VARIABLES: [&str; 5] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
];

#[derive(Debug, Clone)]
pub struct Budget {
    pub bytes: u64,
    /// How it was worked out, unless the user gave it.
    pub origin: Option<String>,
}

impl Budget {
    pub fn of(bytes: u64) -> Self {
        Self { bytes, origin: None }
    }

    /// This rank's share of what is free now under the true limit.
    pub fn from_headroom() -> Result<Self> {
        let host = memwarden_sensors::host_reading().map_err(|error| {
            Error::Unavailable(format!("give a budget, since the memory limit is unknown: {error}"))
        })?;
        Ok(Self::share(host.limit_bytes.saturating_sub(host.used_bytes), &host.limit_source))
    }

    pub fn share(free_bytes: u64, limit_source: &str) -> Self {
        let ranks = local_ranks(|name| std::env::var(name).ok());
        let shared = if ranks > 1 { format!(", shared among {ranks} local ranks") } else { String::new() };
        let origin = format!(
            "{DEFAULT_PERCENT}% of the {} free under the limit of {limit_source}{shared}",
            format_size(free_bytes)
        );
        Self { bytes: (u128::from(free_bytes) * DEFAULT_PERCENT / 100) as u64 / ranks, origin: Some(origin) }
    }

    /// The least budget that streams `checkpoint`, and the tensor that sets it.
    pub fn least(checkpoint: &Checkpoint, conversion: Conversion) -> Option<(u64, Tensor<'_>)> {
        let size = |tensor: &Tensor| tensor.bytes_as(conversion.result(tensor.dtype));
        let largest = checkpoint.tensors().max_by_key(size)?;
        let scratch = if conversion.changes(checkpoint) { MIN_SCRATCH } else { 0 };
        Some((size(&largest).saturating_add(scratch), largest))
    }

    pub(crate) fn require(&self, least: u64, checkpoint: &Checkpoint, tensor: Option<&str>) -> Result<()> {
        if least <= self.bytes {
            return Ok(());
        }
        let origin = self.origin.as_ref().map(|origin| format!(" ({origin})")).unwrap_or_default();
        let purpose = tensor.map_or("to read in pieces".to_owned(), |name| format!("for tensor {}", quoted(name)));
        let (budget, size) = (format_size(self.bytes), format_size(least));
        Err(Error::refused(
            checkpoint.path(),
            format!(
                "a budget of {budget}{origin} is too small {purpose}: the least that would do is {least} bytes ({size})"
            ),
        ))
    }
}

fn local_ranks(variable: impl Fn(&str) -> Option<String>) -> u64 {
    let most = |text: String| text.split(',').filter_map(|node| node.split('(').next()?.trim().parse().ok()).max();
    RANK_VARIABLES.into_iter().find_map(|name| most(variable(name)?).filter(|&ranks| ranks > 0)).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_come_from_the_innermost_launcher_that_makes_sense() {
        let ranks =
            |set: &[(&str, &str)]| local_ranks(|name| Some(set.iter().find(|pair| pair.0 == name)?.1.to_owned()));
        assert_eq!(ranks(&[]), 1);
        assert_eq!(ranks(&[("SLURM_NTASKS_PER_NODE", "1"), ("LOCAL_WORLD_SIZE", "8")]), 8);
        assert_eq!(ranks(&[("SLURM_STEP_TASKS_PER_NODE", "3(x12),4")]), 4);
        assert_eq!(ranks(&[("LOCAL_WORLD_SIZE", "0"), ("MPI_LOCALNRANKS", "many")]), 1);
    }
}
