//! A summary as text, page, live view and metrics.

pub mod bandwidth;
