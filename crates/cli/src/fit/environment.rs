//! The variables under which a job is rehearsed.

use super::workspace::Workspace;
use memwarden_fit::Plan;
use memwarden_fit::advice::{Change, Setting};
use memwarden_fit::gpus::Gpu;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

/// These settings switch off experiment trackers, and keep libraries from using the network by themselves.
const QUIET: [(&str, &str); 15] = [
    ("WANDB_MODE", "disabled"),
    ("SWANLAB_MODE", "disabled"),
    ("COMET_START_ONLINE", "0"),
    ("COMET_MODE", "OFFLINE"),
    ("NEPTUNE_MODE", "debug"),
    ("CLEARML_OFFLINE_MODE", "1"),
    ("RAY_USAGE_STATS_ENABLED", "0"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
    // The Hub's native clients could upload too, so the containment would refuse their connections.
    ("HF_HUB_DISABLE_XET", "1"),
    ("HF_HUB_ENABLE_HF_TRANSFER", "0"),
    ("MLFLOW_ALLOW_FILE_STORE", "true"),
    ("GLOO_SOCKET_IFNAME", "lo"),
    // A pool of compilers would be counted as the job's memory, and gains nothing here.
    ("TORCHINDUCTOR_COMPILE_THREADS", "1"),
    // Threads that spin make each small operation on the host slow on a busy machine.
    ("OMP_WAIT_POLICY", "PASSIVE"),
    ("PYTHONUNBUFFERED", "1"),
];
/// These variables describe this machine or another run, and not the machine that the job will run on.
const REMOVED: [&str; 5] =
    ["CUDA_VISIBLE_DEVICES", "MEMWARDEN_RESCUE_STATE", "MEMWARDEN_LIMIT", "MEMWARDEN_OUT", "MEMWARDEN_STANDIN_COUNT"];

/// Prepends `value` to the user's own value of an environment variable.
pub fn before_own(name: &str, value: impl Into<OsString>, separator: &str) -> OsString {
    let own = std::env::var_os(name).filter(|own| !own.is_empty());
    [Some(value.into()), own].into_iter().flatten().collect::<Vec<_>>().join(separator.as_ref())
}

pub fn for_rehearsal(
    command: &mut Command,
    directory: &Path,
    workspace: &Workspace,
    change: &Change,
    plan: &Plan,
    is_online: bool,
) -> anyhow::Result<()> {
    let values: BTreeMap<_, _> =
        change.settings.iter().filter_map(|(name, (value, _))| Some((name, (*value)?))).collect();
    command.envs(QUIET).env("MEMWARDEN_REHEARSAL", directory).env("MEMWARDEN_REHEARSAL_CACHE", &workspace.cache);
    command.env("MEMWARDEN_REHEARSAL_CHANGES", serde_json::to_string(&values)?);
    command.env("MEMWARDEN_REHEARSAL_PLAN", serde_json::to_string(plan)?);
    command.env("MLFLOW_TRACKING_URI", directory.join("mlruns"));
    for name in REMOVED {
        command.env_remove(name);
    }
    if !is_online {
        command.env("HF_HUB_OFFLINE", "1").env("MEMWARDEN_REHEARSAL_OFFLINE", "1");
    }
    if change.settings.contains_key(&Setting::ExpandableSegments) {
        let name = "PYTORCH_CUDA_ALLOC_CONF";
        command.env(name, before_own(name, "expandable_segments:True", ","));
    }
    Ok(())
}

pub fn for_standin(
    command: &mut Command,
    gpu: &Gpu,
    count: u32,
    directory: &Path,
    workspace: &Workspace,
    overdraws: bool,
) {
    let shared = workspace.path();
    let numbers = [
        ("COUNT", count.into()),
        ("CAPABILITY", gpu.capability.into()),
        ("MULTIPROCESSORS", gpu.multiprocessors.into()),
        ("BYTES", gpu.bytes),
        ("SIZE_ERROR_BYTES", gpu.size_error_bytes),
        ("CONTEXT_BYTES", gpu.context_bytes),
        ("CONTEXT_ERROR_BYTES", gpu.context_error_bytes()),
        ("NVLINKS", gpu.nvlinks.into()),
        ("OVERDRAWS", overdraws.into()),
    ];
    command.envs(numbers.map(|(name, number)| (format!("MEMWARDEN_STANDIN_{name}"), number.to_string())));
    command.env("MEMWARDEN_STANDIN_NAME", gpu.name).env("MEMWARDEN_STANDIN_DIRECTORY", directory);
    command.env("LD_LIBRARY_PATH", before_own("LD_LIBRARY_PATH", shared, ":")).env("TRITON_LIBCUDA_PATH", shared);
    // A GPU job's CPU operations are small. On a busy machine, waking threads takes far longer than the work.
    command.env("OMP_NUM_THREADS", std::env::var_os("OMP_NUM_THREADS").unwrap_or_else(|| "1".into()));
    command.env("PATH", before_own("PATH", workspace.programs(), ":"));
    // Autotuning results from the stand-in are meaningless, and must not reach the caches that real runs use.
    // Autotuning takes memory that each `fit` must see, so Inductor's cache is not kept for the next one either.
    command.env("TRITON_CACHE_DIR", workspace.cache.join("triton"));
    command.env("TORCHINDUCTOR_CACHE_DIR", shared.join("inductor"));
}
