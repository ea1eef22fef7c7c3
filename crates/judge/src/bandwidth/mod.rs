//! What timed copies say about a link.

mod link;

pub use link::Link;
