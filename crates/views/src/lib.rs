//! A summary as text, page, live view and metrics.

pub mod bandwidth;
mod devices;
pub mod message;
pub mod rescue;
pub mod speaker;
pub mod text;
