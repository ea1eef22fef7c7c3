//! A safetensors reader that keeps to a memory budget.
//!
//! A [`Checkpoint`] is the checked headers. A [`Stream`] reads its tensors one after another into memory of their own,
//! and a [`Filler`] reads them, or parts of them, into memory that the caller has.

mod budget;
mod cast;
mod checkpoint;
mod error;
mod fill;
mod header;
mod locate;
mod memory;
mod meter;
mod pages;
mod progress;
mod readers;
mod shard;
mod stream;

pub use budget::Budget;
pub use cast::{Conversion, converts};
pub use checkpoint::{Checkpoint, Tensor};
pub use error::{Error, Result};
pub use fill::{Filler, Part};
pub use header::dtype_named;
pub use memory::Block;
pub use meter::Meter;
pub use safetensors::Dtype;
pub use stream::{Loaded, Stream, Usage};
