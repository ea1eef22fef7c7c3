//! Feeds damaged input to every reader. The tests do so briefly from fixed seeds, and `scripts/fuzz` for as long as
//! it is let. A target panics on a fault, and says whether its input was understood.
#![cfg(target_os = "linux")]

mod mutate;
mod targets;

pub use mutate::mutate;
use std::path::Path;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]) -> bool,
    /// A folder of sound inputs, from this crate's own.
    seed_folder: &'static str,
}

pub const TARGETS: [Target; 4] = [
    Target { name: "recording", run: targets::recording, seed_folder: "../../tests/run/format-1" },
    Target { name: "messages", run: targets::messages, seed_folder: "seeds/messages" },
    Target { name: "cgroups", run: targets::cgroups, seed_folder: "seeds/cgroups" },
    Target { name: "sizes", run: targets::size, seed_folder: "seeds/sizes" },
];

impl Target {
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let entries = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(self.seed_folder)).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        // Beside each recording is its report.
        paths.retain(|path| path.extension().is_none_or(|extension| extension != "json"));
        paths.sort();
        paths.iter().map(|path| std::fs::read(path).unwrap()).collect()
    }
}
