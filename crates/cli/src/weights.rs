//! `memwarden weights`.

use crate::output::{complain, print};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use memwarden_judge::common::size::{format_count, format_size};
use memwarden_judge::common::text::{printable, shortened};
use memwarden_weights::{Budget, Checkpoint, Conversion};
use serde_json::json;

/// Longer than any real tensor's name.
const MAX_NAME_CHARS: usize = 200;

#[derive(clap::Args)]
pub struct Options {
    /// A safetensors file, an index of shards, or a model's directory
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct Totals {
    tensors: u64,
    parameters: u64,
    bytes: u64,
}

struct Headroom {
    free_bytes: u64,
    limit_source: String,
    default_budget: u64,
}

struct Overview<'a> {
    checkpoint: &'a Checkpoint,
    all: Totals,
    dtypes: BTreeMap<String, Totals>,
    least_budget: u64,
    largest: Option<&'a str>,
    headroom: Option<Headroom>,
}

pub fn show(options: &Options) -> anyhow::Result<ExitCode> {
    let checkpoint = Checkpoint::open(&options.path)?;
    let (mut all, mut dtypes) = (Totals::default(), BTreeMap::<_, Totals>::new());
    for tensor in checkpoint.tensors() {
        for totals in [&mut all, dtypes.entry(tensor.dtype.to_string()).or_default()] {
            totals.tensors += 1;
            totals.parameters = totals.parameters.saturating_add(tensor.elements());
            totals.bytes = totals.bytes.saturating_add(tensor.bytes);
        }
    }
    let least = Budget::least(&checkpoint, Conversion::default());
    let (least_budget, largest) = least.map_or((0, None), |(bytes, tensor)| (bytes, Some(tensor.name)));
    let overview = Overview { checkpoint: &checkpoint, all, dtypes, least_budget, largest, headroom: headroom() };
    print(&if options.json { as_json(&overview) } else { as_text(&overview) })
}

fn headroom() -> Option<Headroom> {
    let unknown = |error: &_| complain("warning", &format!("whether it fits is unknown: {error}"));
    let host = memwarden_sensors::host_reading().inspect_err(unknown).ok()?;
    let free_bytes = host.limit_bytes.saturating_sub(host.used_bytes);
    let default_budget = Budget::share(free_bytes, &host.limit_source).bytes;
    Some(Headroom { free_bytes, limit_source: host.limit_source.to_string(), default_budget })
}

fn as_json(Overview { checkpoint, all, dtypes, least_budget, largest, headroom }: &Overview) -> String {
    let totals =
        |totals: &Totals| json!({"tensors": totals.tensors, "parameters": totals.parameters, "bytes": totals.bytes});
    let headroom = headroom.as_ref();
    let overview = json!({
        "format": 1,
        "files": checkpoint.files().map(|file| file.to_string_lossy()).collect::<Vec<_>>(),
        "tensors": all.tensors,
        "parameters": all.parameters,
        "bytes": all.bytes,
        "dtypes": dtypes.iter().map(|(name, counts)| (name, totals(counts))).collect::<BTreeMap<_, _>>(),
        "largest_tensor": largest,
        "least_budget_bytes": least_budget,
        "free_bytes": headroom.map(|headroom| headroom.free_bytes),
        "limit_source": headroom.map(|headroom| &headroom.limit_source),
        "default_budget_bytes": headroom.map(|headroom| headroom.default_budget),
        "fits_whole": headroom.map(|headroom| all.bytes <= headroom.free_bytes),
        "fits_streamed": headroom.map(|headroom| *least_budget <= headroom.default_budget),
    });
    format!("{overview:#}")
}

fn as_text(Overview { checkpoint, all, dtypes, least_budget, largest, headroom }: &Overview) -> String {
    let mut text = format!("{:12}{:>9}{:>19}{:>11}\n", "dtype", "tensors", "parameters", "size");
    let files = checkpoint.files().len();
    let total = if files == 1 { "all".to_owned() } else { format!("{files} files") };
    for (name, Totals { tensors, parameters, bytes }) in dtypes.iter().chain([(&total, all)]) {
        let (tensors, parameters, size) = (format_count(*tensors), format_count(*parameters), format_size(*bytes));
        text += &format!("{name:12}{tensors:>9}{parameters:>19}{size:>11}\n");
    }
    text.push('\n');
    if let Some(name) = largest {
        let (size, name) = (format_size(*least_budget), printable(&shortened(name, MAX_NAME_CHARS)));
        text += &format!("least budget  {size} ({least_budget} bytes), for {name}\n");
    }
    if let Some(Headroom { free_bytes, limit_source, default_budget }) = headroom {
        text += &format!("free here     {}, limit set by {}\n", format_size(*free_bytes), printable(limit_source));
        let budget = format_size(*default_budget);
        let verdict = match (all.bytes <= *free_bytes, least_budget <= default_budget) {
            (true, true) => "yes, whole (the weights alone, without the framework's own memory)".to_owned(),
            (true, false) => format!("barely: whole, but the default budget of {budget} is too small to stream it"),
            (false, true) => "not whole, but streamed".to_owned(),
            (false, false) => format!("no: not whole, and the default budget of {budget} is too small to stream it"),
        };
        text += &format!("fits          {verdict}\n");
    }
    text
}
