//! A summary as text, page, live view and metrics.

pub mod bandwidth;
pub mod message;
pub mod speaker;
pub mod text;
