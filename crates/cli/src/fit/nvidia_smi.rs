//! `nvidia-smi` within a rehearsal. Scripts ask it for a free device, or log its table.

use anyhow::{Context, bail};
use memwarden_sensors::{Device, Devices};
use std::process::ExitCode;

/// The executable acts as `nvidia-smi` when this is its `argv[0]`.
pub const NAME: &str = "nvidia-smi";
/// The CUDA version is the stand-in's. The driver version is that of a driver which supports this CUDA version.
const DRIVER_VERSION: &str = "595.45.04";
const CUDA_VERSION: &str = "13.2";
const NOT_AVAILABLE: &str = "[N/A]";

struct Gpu {
    index: usize,
    device: Device,
    total_mib: u64,
    used_mib: u64,
}

/// A figure, and its unit.
type Value = (String, &'static str);

impl Gpu {
    fn bus(&self) -> String {
        format!("00000000:{:02X}:00.0", self.index)
    }

    fn processes(&self) -> Vec<(u32, u64)> {
        self.device.tenants().into_iter().flatten().map(|it| (it.pid, it.bytes.unwrap_or(0) >> 20)).collect()
    }

    fn value(&self, field: &str) -> Value {
        let (text, mib) = (|text: &str| (text.to_owned(), ""), |mib: u64| (mib.to_string(), "MiB"));
        match field.strip_prefix("gpu_").unwrap_or(field) {
            "index" => text(&self.index.to_string()),
            "name" => text(&self.device.model),
            "uuid" => text(&self.device.uuid),
            "pci.bus_id" | "bus_id" => text(&self.bus()),
            "serial" => text(&format!("{:013}", self.index)),
            "count" => text(&setting("COUNT")),
            "driver_version" => text(DRIVER_VERSION),
            "compute_cap" => text(&format!("{:.1}", setting("CAPABILITY").parse::<f64>().unwrap_or(0.0) / 10.0)),
            "memory.total" => mib(self.total_mib),
            "memory.used" => mib(self.used_mib),
            "memory.free" => mib(self.total_mib - self.used_mib),
            "memory.reserved" => mib(0),
            "utilization.gpu" | "utilization.memory" | "fan.speed" => ("0".to_owned(), "%"),
            "temperature.gpu" => text("30"),
            "power.draw" => ("50.00".to_owned(), "W"),
            "power.limit" => ("300.00".to_owned(), "W"),
            "pstate" => text("P0"),
            "compute_mode" => text("Default"),
            "display_active" | "display_mode" | "mig.mode.current" => text("Disabled"),
            _ => text(NOT_AVAILABLE),
        }
    }

    fn process_value(&self, (pid, mib): (u32, u64), field: &str) -> Value {
        match field {
            "pid" => (pid.to_string(), ""),
            "name" | "process_name" => ("python".to_owned(), ""),
            "used_memory" | "used_gpu_memory" => (mib.to_string(), "MiB"),
            _ => self.value(field),
        }
    }
}

fn setting(name: &str) -> String {
    std::env::var(format!("MEMWARDEN_STANDIN_{name}")).unwrap_or_default()
}

/// The value of an option, given after `=` or as the next word.
fn option<'a>(words: &'a [String], names: &[&str]) -> Option<&'a str> {
    words.iter().enumerate().find_map(|(index, word)| match word.split_once('=') {
        Some((name, value)) => names.contains(&name).then_some(value),
        None => words.get(index + 1).filter(|_| names.contains(&word.as_str())).map(String::as_str),
    })
}

fn csv(fields: &[&str], rows: &[Vec<Value>], format: &str) -> String {
    let unit = |column: usize| rows.first().map_or("", |row| row[column].1);
    let title = |(column, field): (usize, &&str)| match unit(column) {
        "" => (*field).to_owned(),
        unit => format!("{field} [{unit}]"),
    };
    let cell = |(figure, unit): &Value| {
        if unit.is_empty() || format.contains("nounits") { figure.clone() } else { format!("{figure} {unit}") }
    };
    let header = (!format.contains("noheader")).then(|| fields.iter().enumerate().map(title).collect::<Vec<_>>());
    let lines = header.into_iter().chain(rows.iter().map(|row| row.iter().map(cell).collect()));
    lines.map(|cells| cells.join(", ") + "\n").collect()
}

fn table(gpus: &[Gpu]) -> String {
    let rule = |edge: char, line: &str, joint: &str| {
        format!("{edge}{}{edge}\n", [41, 24, 22].map(|width| line.repeat(width)).join(joint))
    };
    let row = |left: &str, middle: &str, right: &str| format!("| {left:<39} | {middle:>22} | {right:>20} |\n");
    let wide = |text: &str| format!("| {text:<87} |\n");
    let versions =
        format!("NVIDIA-SMI {DRIVER_VERSION:<22} Driver Version: {DRIVER_VERSION:<14} CUDA Version: {CUDA_VERSION}");
    let mut text = rule('+', "-", "-") + &wide(&versions) + &rule('+', "-", "+");
    text += &row("GPU  Name                 Persistence-M", "Bus-Id          Disp.A", "Volatile Uncorr. ECC");
    text += &row("Fan  Temp   Perf          Pwr:Usage/Cap", "Memory-Usage", "GPU-Util  Compute M.");
    text += &rule('|', "=", "+");
    for gpu in gpus {
        text += &row(&format!("{:>3}  {:<30} Off", gpu.index, gpu.device.model), &format!("{} Off", gpu.bus()), "0");
        let memory = format!("{}MiB / {:>6}MiB", gpu.used_mib, gpu.total_mib);
        text += &(row("N/A   30C    P0             50W /  300W", &memory, "0%      Default") + &rule('+', "-", "+"));
    }
    text += &("\n".to_owned() + &rule('+', "-", "-") + &wide("Processes:"));
    text += &(wide(&format!(" GPU   GI   CI {:>16}   Type   {:<35}GPU Memory", "PID", "Process name"))
        + &rule('|', "=", "="));
    let line = |index: usize, (pid, mib): (u32, u64)| {
        wide(&format!("{index:>4}   N/A  N/A{pid:>16}      C   {:<35}{mib:>7}MiB", "python"))
    };
    let processes: String =
        gpus.iter().flat_map(|gpu| gpu.processes().into_iter().map(|it| line(gpu.index, it))).collect();
    text + &if processes.is_empty() { wide(" No running processes found") } else { processes } + &rule('+', "-", "-")
}

fn details(gpus: &[Gpu]) -> String {
    let line = |depth: usize, name: &str, value: &str| format!("{:<42}: {value}\n", " ".repeat(4 * depth) + name);
    let of = |gpu: &Gpu| {
        let memory = ["Total", "Used", "Free"]
            .map(|name| line(2, name, &format!("{} MiB", gpu.value(&format!("memory.{}", name.to_lowercase())).0)));
        format!(
            "GPU {}\n    FB Memory Usage\n{}{}\n",
            gpu.bus(),
            memory.concat(),
            line(1, "Product Name", &gpu.device.model)
        )
    };
    let header = line(0, "Driver Version", DRIVER_VERSION) + &line(0, "CUDA Version", CUDA_VERSION);
    format!("\n==============NVSMI LOG==============\n\n{header}\n") + &gpus.iter().map(of).collect::<String>()
}

fn answer(words: &[String]) -> anyhow::Result<String> {
    let mut gpus = Vec::new();
    for (index, device) in Devices::open().all.into_iter().enumerate() {
        let reading = device.read_own()?.context("the device has no memory of its own")?;
        gpus.push(Gpu { index, device, total_mib: reading.limit_bytes >> 20, used_mib: reading.used_bytes >> 20 });
    }
    if let Some(ids) = option(words, &["-i", "--id"]) {
        gpus.retain(|gpu| ids.split(',').any(|id| id == gpu.index.to_string() || id == gpu.device.uuid));
    }
    if gpus.is_empty() {
        bail!("No devices were found");
    }
    let has = |names: &[&str]| words.iter().any(|word| names.contains(&word.as_str()));
    let fields = |name| option(words, &[name]).map(|it| it.split(',').map(str::trim).collect::<Vec<_>>());
    let format = option(words, &["--format"]).unwrap_or_default();
    Ok(if let Some(fields) = fields("--query-gpu") {
        csv(
            &fields,
            &gpus.iter().map(|gpu| fields.iter().map(|it| gpu.value(it)).collect()).collect::<Vec<_>>(),
            format,
        )
    } else if let Some(fields) = fields("--query-compute-apps") {
        let row = |gpu: &Gpu, process| fields.iter().map(|it| gpu.process_value(process, it)).collect();
        let rows = gpus.iter().flat_map(|gpu| gpu.processes().into_iter().map(|it| row(gpu, it)));
        csv(&fields, &rows.collect::<Vec<_>>(), format)
    } else if has(&["-L", "--list-gpus"]) {
        gpus.iter()
            .map(|gpu| format!("GPU {}: {} (UUID: {})\n", gpu.index, gpu.device.model, gpu.device.uuid))
            .collect()
    } else if has(&["-q", "--query"]) {
        details(&gpus)
    } else {
        table(&gpus)
    })
}

pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()).collect();
    let printed = answer(&words).and_then(|text| crate::output::print(&text));
    printed.inspect_err(|error| crate::output::complain("error", &format!("{error:#}"))).unwrap_or(ExitCode::FAILURE)
}
