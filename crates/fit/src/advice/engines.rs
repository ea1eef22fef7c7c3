//! The settings with which an inference engine may start, or leave room for the rest of the job.

use super::change::{Change, Setting, Value};
use crate::finding::Engine;
use crate::rehearsal::Rehearsal;
use memwarden_judge::common::engines::{Refusal, Words};
use memwarden_judge::record::answer::Answer;

/// With a larger share of the device, an engine leaves too little for what it allocates after its profiling run.
const MAX_SHARE: f64 = 0.95;
/// A length is advised in whole multiples of this.
const LENGTH_UNIT: u64 = 1024;
const MAX_DEVICE_FACTOR: u32 = 16;
/// NCCL and the engine's own buffers take about this much more once a model is split.
const COMMUNICATION_BYTES: u64 = 2 << 30;

struct Adviser<'a> {
    rehearsal: &'a Rehearsal,
    engine: &'a Engine,
    words: Words,
    command: &'a [String],
    total: f64,
    /// What a real device may take beyond the rehearsal.
    margin: u64,
}

impl Adviser<'_> {
    fn change(&self, setting: Setting, name: &str, value: Value) -> Change {
        let shown = match value {
            Value::Number(it) => it.to_string(),
            Value::Share(it) => it.to_string(),
            Value::Flag(it) => it.to_string(),
            Value::Text(it) if self.engine.has_options => it.to_owned(),
            Value::Text(it) => format!("{it:?}"),
        };
        let words = match self.engine.has_options {
            true => format!("--{} {shown}", name.replace('_', "-")),
            false => format!("{name}={shown}"),
        };
        Change {
            settings: [(setting, (Some(value), words))].into(),
            command: self.command.to_vec(),
            ..Change::default()
        }
    }

    /// The share that gives the engine this many bytes more, or fewer.
    fn share(&self, bytes: f64) -> Option<Change> {
        let steps = 100.0 * (self.engine.share + bytes / self.total);
        let share = if bytes > 0.0 { steps.ceil() } else { steps.floor() } / 100.0;
        let is_sensible = share > 0.0 && (bytes < 0.0 || share <= MAX_SHARE);
        is_sensible.then(|| self.change(Setting::Share, self.words.share, Value::Share(share)))
    }

    fn shorter(&self, request: u64, cache: u64) -> Option<Change> {
        let longest = self.engine.max_length as f64 * cache.saturating_sub(self.margin) as f64 / request as f64;
        let length = Some(longest as u64 / LENGTH_UNIT * LENGTH_UNIT).filter(|it| *it > 0)?;
        Some(self.change(Setting::MaxLength, self.words.max_length, Value::Number(length)))
    }

    fn smaller_cache(&self, request: u64, cache: u64) -> Option<Change> {
        let change = self.change(Setting::CacheType, self.words.cache_type, Value::Text(self.words.eight_bits));
        let helps = !self.engine.is_cache_quantized && request / 2 + self.margin < cache;
        helps.then_some(Change { changes_results: true, ..change })
    }

    /// The fewest devices over which the weights and one request's cache would leave enough.
    fn more_devices(&self, request: u64, shortfall: u64) -> Option<Change> {
        let (split, own) = (self.rehearsal.engine_memory.weights + request, self.engine.tensor_parallel);
        let wanted = shortfall + self.margin + if own == 1 { COMMUNICATION_BYTES } else { 0 };
        let factors = (1..=MAX_DEVICE_FACTOR.ilog2()).map(|power| 1u32 << power);
        let factor = factors
            .filter(|it| self.engine.attention_heads.is_multiple_of(own * it))
            .find(|it| split - split / u64::from(*it) > wanted)?;
        let change =
            self.change(Setting::TensorParallel, self.words.tensor_parallel, Value::Number((own * factor).into()));
        Some(Change { device_factor: Some(factor), ..change })
    }

    /// An engine reserves memory to sample tokens for a full batch, so a smaller batch leaves more for the cache.
    fn fewer_requests(&self) -> Option<Change> {
        let fewer = self.engine.max_requests.map(|it| it / 4).filter(|it| *it > 0)?;
        Some(self.change(Setting::MaxRequests, self.words.max_requests, Value::Number(fewer)))
    }
}

/// Returns changes to the engine's settings, in the order in which to try them.
pub fn changes(rehearsal: &Rehearsal, answer: &Answer, command: &[String]) -> Vec<Change> {
    let device = answer.tightest().filter(|it| it.name.is_device() && answer.is_short_of_memory());
    let (Some(engine), Some(serving), Some(device)) = (&rehearsal.engine, &answer.serving, device) else {
        return Vec::new();
    };
    let (total, margin) = (device.limit_bytes.unwrap_or(1) as f64, device.high_bytes() - device.need_bytes);
    let it = Adviser { rehearsal, engine, words: engine.name.words(), command, total, margin };
    let shortfall = rehearsal.engine_shortfall().unwrap_or(0);
    let (more, lacking) = ((shortfall + margin as i64) as f64, shortfall.max(0) as u64);
    let for_cache = |request, cache| {
        let splitting = it.more_devices(request, lacking).filter(|_| serving.phases.is_empty());
        vec![it.share(more), it.shorter(request, cache), it.smaller_cache(request, cache), splitting]
    };
    let all = match rehearsal.refusal() {
        Some(Refusal::Occupied { .. }) => vec![it.share(-more)],
        Some(Refusal::ShortCache { needed, available, .. }) => for_cache(needed, available),
        Some(Refusal::NoCache(_)) => {
            let is_close = lacking < rehearsal.engine_memory.activations;
            let most =
                it.share((MAX_SHARE - engine.share) * total - 1.0).filter(|_| engine.share + more / total < MAX_SHARE);
            vec![most, it.fewer_requests().filter(|_| is_close), it.more_devices(0, lacking)]
        }
        None if serving.is_short => {
            for_cache(serving.kv_cache_bytes.saturating_add_signed(shortfall), serving.kv_cache_bytes)
        }
        None => {
            let excess = device.high_bytes() as f64 - total;
            let can_give = excess < -more && (serving.phases.is_empty() || serving.share_range.is_some());
            vec![it.share(-excess).filter(|_| can_give), it.fewer_requests().filter(|_| serving.phases.is_empty())]
        }
    };
    all.into_iter().flatten().collect()
}
