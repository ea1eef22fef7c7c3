//! `--rescue`, as the supervisor sees it: asking for a save, ending a try, and deciding on the next.

#[cfg(target_os = "linux")]
mod desk;
#[cfg(target_os = "linux")]
pub mod family;
mod options;
#[cfg(target_os = "linux")]
mod tries;

pub use options::Options;
#[cfg(target_os = "linux")]
pub use tries::Tries;
