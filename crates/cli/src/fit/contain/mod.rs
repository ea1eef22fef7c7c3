//! Keeping a rehearsal from changing anything of the user's. `docs/fit.md` gives the limits of each method.

pub mod namespaces;
pub mod tracing;

use serde::{Deserialize, Serialize};

pub const OPEN_NETWORK: &str = "the job uploads only through Python's HTTP clients, which were limited to downloads";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Means {
    /// The job's system calls are redirected.
    Tracing,
    /// For a machine that forbids tracing: the job has mounts of its own, and no network until it needs one.
    Namespaces,
}
