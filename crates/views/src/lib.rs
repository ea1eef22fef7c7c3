//! A summary as text, page, live view and metrics.

pub mod bandwidth;
mod devices;
pub mod message;
pub mod speaker;
pub mod text;
