//! AMD GPUs, through the files of the amdgpu and KFD kernel drivers.

use super::device::{Board, Device, DeviceError, Driver};
use crate::Reading;
use memwarden_bandwidth::Link;
use memwarden_judge::record::devices::Tenant;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Two sizes within this share of each other are of the same memory.
const SAME_SIZE: f64 = 0.01;

struct Gpu {
    /// The PCI device's directory.
    directory: PathBuf,
    /// One directory for each compute process.
    processes: PathBuf,
    id: u64,
    /// The size of GTT, the host memory that the GPU may map. It is set for an APU that allocates from there, and not
    /// from its small carve-out.
    gtt_bytes: Option<u64>,
}

/// In the order of the compute driver's nodes, which is ROCm's.
pub fn boards(root: &Path) -> Vec<Board> {
    let kfd = root.join("sys/class/kfd/kfd");
    let mut nodes = numbered(&kfd.join("topology/nodes")).unwrap_or_default();
    nodes.sort();
    let board = |(_, node): (u32, PathBuf)| {
        let properties = text(&node.join("properties"))?;
        let property = |key| property(&properties, key);
        // CPUs are nodes too.
        property("simd_count ").filter(|&count| count > 0)?;
        let render = format!("renderD{}", property("drm_render_minor ")?);
        // A container sees every device in sysfs, but has nodes only for its own.
        root.join("dev/dri").join(&render).exists().then_some(())?;
        let directory = root.join("sys/class/drm").join(render).join("device");
        let model = text(&directory.join("product_name")).filter(|name| !name.is_empty()).unwrap_or("AMD GPU".into());
        let uuid = property("unique_id ").filter(|&id| id != 0).map(|id| format!("GPU-{id:016x}")).unwrap_or_default();
        let gtt_bytes = gtt_bytes(&node, &directory);
        let gpu = Gpu { directory, processes: kfd.join("proc"), id: number(&node.join("gpu_id"))?, gtt_bytes };
        Some(Board { whole: Device { model, uuid, serial: gpu.id, driver: Arc::new(gpu) }, partitions: Vec::new() })
    };
    nodes.into_iter().filter_map(board).collect()
}

/// No file marks an APU, but the compute driver gives the size of whichever memory it allocates from.
fn gtt_bytes(node: &Path, directory: &Path) -> Option<u64> {
    let bank = |(_, bank): (u32, PathBuf)| property(&text(&bank.join("properties"))?, "size_in_bytes ");
    let offered = numbered(&node.join("mem_banks"))?.into_iter().filter_map(bank).fold(0, u64::saturating_add);
    let [vram, gtt] = ["mem_info_vram_total", "mem_info_gtt_total"].map(|name| number(&directory.join(name)));
    let (vram, gtt) = (vram.unwrap_or(0), gtt?);
    let is_offered = |total: u64| total.abs_diff(offered) as f64 <= SAME_SIZE * offered as f64;
    (!is_offered(vram) && (offered > vram || is_offered(gtt))).then_some(offered.min(gtt))
}

impl Driver for Gpu {
    fn name(&self) -> &'static str {
        if self.gtt_bytes.is_some() { "amdgpu's GTT" } else { "amdgpu" }
    }

    fn memory(&self) -> Result<Option<Reading>, DeviceError> {
        let read = |name| {
            let path = self.directory.join(name);
            number(&path).ok_or_else(|| DeviceError(format!("cannot read a number from {}", path.display())))
        };
        let (limit_bytes, used_bytes) = match self.gtt_bytes {
            Some(total) => (total, read("mem_info_gtt_used")?),
            None => (read("mem_info_vram_total")?, read("mem_info_vram_used")?),
        };
        Ok(Some(Reading { limit_bytes, used_bytes, ..Reading::default() }))
    }

    fn tenants(&self) -> Option<Vec<Tenant>> {
        let tenant = |(pid, directory): (u32, PathBuf)| {
            let bytes = number(&directory.join(format!("vram_{}", self.id))).filter(|&bytes| bytes > 0)?;
            Some(Tenant { pid, bytes: Some(bytes) })
        };
        Some(numbered(&self.processes)?.into_iter().filter_map(tenant).collect())
    }

    fn link(&self) -> Option<Link> {
        let first_word = |name: &str| text(&self.directory.join(name))?.split(' ').next()?.parse::<f64>().ok();
        let generation = |name| Link::generation_of(first_word(name)?);
        Link::new(
            generation("current_link_speed")?,
            first_word("current_link_width")? as u32,
            generation("max_link_speed")?,
            first_word("max_link_width")? as u32,
        )
    }
}

fn numbered(directory: &Path) -> Option<Vec<(u32, PathBuf)>> {
    let entries = std::fs::read_dir(directory).ok()?.flatten();
    Some(entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()))).collect())
}

fn property(properties: &str, key: &str) -> Option<u64> {
    properties.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}

fn text(path: &Path) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

fn number(path: &Path) -> Option<u64> {
    text(path)?.parse().ok()
}
