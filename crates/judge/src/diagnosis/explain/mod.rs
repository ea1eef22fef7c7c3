//! Asks each cause's rule about a situation, and ranks the answers.

mod death;
mod device;
mod host;
mod rank;

pub use death::{at_limit, death};
pub use device::{device_error, device_growth, device_spill};
pub use host::host_growth;
pub use rank::MIN_SHARE;
