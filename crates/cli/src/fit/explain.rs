//! Reads the block lifetimes and the job's configuration file, from which causes and headroom are worked out.

use super::options::Options;
use super::rehearse::Outcome;
use anyhow::Context;
use memwarden_fit::configuration::{self, Configured};
use memwarden_fit::gpus::Gpu;
use memwarden_fit::{advice, waste};
use memwarden_watch::{locate, site_of};

const SNAPSHOT_FILE: &str = "snapshot.pickle";
/// A larger file is taken to be data, and not configuration.
const MAX_CONFIGURATION_BYTES: u64 = 1 << 20;

fn configured_batch_size(command: &[String]) -> Option<Configured> {
    let files = command.iter().flat_map(|word| word.rsplit('=').next());
    files.filter(|file| configuration::ENDINGS.iter().any(|it| file.ends_with(it))).find_map(|file| {
        std::fs::metadata(file).ok().filter(|it| it.is_file() && it.len() <= MAX_CONFIGURATION_BYTES)?;
        Configured::batch_size(file, &String::from_utf8_lossy(&std::fs::read(file).ok()?))
    })
}

pub fn add_causes(outcome: &mut Outcome, options: &Options, gpu: Option<&Gpu>) -> anyhow::Result<()> {
    let Outcome { rehearsal, answer, command, directory } = outcome;
    rehearsal.configured = configured_batch_size(command);
    answer.headroom =
        gpu.filter(|_| options.search.is_none()).and_then(|it| advice::headroom(rehearsal, answer, command, it));
    let is_wanted = answer.is_short_of_memory() || options.is_drawn();
    let Some((pid, _)) = rehearsal.traced_process(answer).filter(|_| is_wanted) else { return Ok(()) };
    let records = waste::parse(&std::fs::read(directory.join(format!("lifetimes-{pid}"))).unwrap_or_default());
    let trace = rehearsal.trace(answer, &records);
    rehearsal.explain(answer, trace.as_ref(), options.is_drawn(), site_of, locate);
    if let Some((trace, path)) = trace.zip(options.out.as_ref().map(|it| it.join(SNAPSHOT_FILE))) {
        let pickled = serde_pickle::to_vec(&trace.snapshot(), Default::default())?;
        std::fs::write(&path, pickled).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
