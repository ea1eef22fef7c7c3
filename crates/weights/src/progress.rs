//! The progress bar.

use std::io::IsTerminal;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Draws on a terminal only, for one rank of a node, and leaves nothing behind when dropped.
#[derive(Default)]
pub(crate) struct Progress {
    total_bytes: u64,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub fn new(total_bytes: u64) -> Self {
        let set =
            |name| std::env::var(name).is_ok_and(|value| !matches!(value.trim(), "" | "0" | "false" | "no" | "off"));
        let wanted = std::io::stderr().is_terminal() && !set("LOCAL_RANK") && !set("MEMWARDEN_QUIET");
        Self { total_bytes: if wanted { total_bytes } else { 0 }, bar: None }
    }

    pub fn show(&mut self, bytes: u64) {
        if self.total_bytes == 0 {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("loading weights {wide_bar} {bytes}/{total_bytes}, {eta} left");
            let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
            ProgressBar::new(self.total_bytes).with_style(style).with_finish(ProgressFinish::AndClear)
        });
        bar.set_position(bytes);
    }
}
