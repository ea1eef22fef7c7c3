//! The simulated devices, as `MEMWARDEN_STANDIN_*` describes them.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::LazyLock;

const MAX_CARDS: u64 = 64;

/// All of its devices are alike.
pub struct Machine {
    /// Shared by every process that is to see the same devices.
    pub directory: PathBuf,
    pub count: usize,
    pub name: String,
    pub multiprocessors: i32,
    /// Such as 75 or 80.
    pub capability: i32,
    /// What CUDA gives as the total.
    pub bytes: u64,
    /// How much smaller a real one may be.
    pub size_error_bytes: u64,
    pub context_bytes: u64,
    pub context_error_bytes: u64,
    pub nvlinks: u64,
    /// If this is set, cuDNN is not asked, and has one engine with this workspace.
    pub workspace_bytes: Option<u64>,
    /// A request that doesn't fit is granted anyway: see `accounts`.
    pub overdraws: bool,
    /// The job runs under `fit`. Each rank then runs alone, and NCCL assumes that the other ranks behave as it does.
    pub is_rehearsal: bool,
    /// In a container, the driver knows a process by another id than its own.
    pub pid_offset: u32,
}

pub static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let number = |name: &str| std::env::var(format!("MEMWARDEN_STANDIN_{name}")).ok()?.parse::<u64>().ok();
    let directory = std::env::var_os("MEMWARDEN_STANDIN_DIRECTORY");
    Machine {
        count: directory.as_ref().map_or(0, |_| number("COUNT").unwrap_or(1).min(MAX_CARDS) as usize),
        directory: directory.unwrap_or_default().into(),
        name: std::env::var("MEMWARDEN_STANDIN_NAME").unwrap_or_else(|_| "memwarden stand-in".to_owned()),
        multiprocessors: number("MULTIPROCESSORS").unwrap_or(108) as i32,
        overdraws: number("OVERDRAWS") == Some(1),
        is_rehearsal: std::env::var_os("MEMWARDEN_REHEARSAL").is_some(),
        capability: number("CAPABILITY").unwrap_or(80) as i32,
        bytes: number("BYTES").unwrap_or(16 << 30),
        context_bytes: number("CONTEXT_BYTES").unwrap_or(400 << 20),
        size_error_bytes: number("SIZE_ERROR_BYTES").unwrap_or(0),
        context_error_bytes: number("CONTEXT_ERROR_BYTES").unwrap_or(0),
        nvlinks: number("NVLINKS").unwrap_or(0),
        workspace_bytes: number("WORKSPACE_BYTES"),
        pid_offset: number("PID_OFFSET").unwrap_or(0) as u32,
    }
});

impl Machine {
    /// An NVSwitch of Hopper's generation or later can write to several devices at once.
    pub fn has_multicast(&self) -> bool {
        self.nvlinks > 0 && self.capability >= 90
    }

    /// Threads and blocks on a multiprocessor, and KiB of shared memory for a block.
    pub fn limits(&self) -> (i32, i32, i32) {
        match self.capability {
            ..70 => (2048, 32, 48),
            70..75 => (2048, 32, 96),
            75 => (1024, 16, 64),
            76..=80 => (2048, 32, 163),
            81..89 => (1536, 16, 99),
            89 | 120.. => (1536, 24, 99),
            _ => (2048, 32, 227),
        }
    }
}

thread_local! {
    /// True while the real cuDNN is planning in this thread, when it must find no device.
    pub static IS_HIDDEN: Cell<bool> = const { Cell::new(false) };
}

pub fn uuid(card: usize) -> [u8; 16] {
    [card as u8 + 1; 16]
}

pub fn uuid_text(card: usize) -> String {
    let digits = |bytes: usize| format!("{:02x}", card + 1).repeat(bytes);
    format!("GPU-{}", [4, 2, 2, 2, 6].map(digits).join("-"))
}

/// The cards that `CUDA_VISIBLE_DEVICES` lists, up to its first entry that names none.
pub fn visible() -> Vec<usize> {
    let cards = 0..MACHINE.count;
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return cards.collect() };
    let named = |entry: &str| {
        cards.clone().find(|&it| entry == it.to_string() || (entry.len() > 4 && uuid_text(it).starts_with(entry)))
    };
    list.split(',').map_while(|entry| named(entry.trim())).collect()
}
