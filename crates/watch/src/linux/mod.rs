//! Watching a job on Linux.

mod agents;
mod devices;
mod host;
mod investigation;
mod job;
mod jumps;
mod kills;
mod link;
mod pools;
mod rescuer;
mod sampling;
mod source;
mod stacks;
mod survey;
mod tracer;
mod watcher;

pub use link::Link;
pub use rescuer::Rescuer;
pub use watcher::{Options, Root, Sender, Watcher};

pub fn node_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
