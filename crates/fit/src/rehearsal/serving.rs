//! What an inference engine has room for. It takes its share of a device by design, so its need says little.

use super::Rehearsal;
use crate::finding::{Engine, KvCache, Phase};
use memwarden_judge::common::engines::Refusal;
use memwarden_judge::common::size::format_size;
use memwarden_judge::record::answer::{Need, Serving, Verdict};
use memwarden_judge::record::bill::Use;

const ENGINES_PHASES: [Phase; 2] = [Phase::Generation, Phase::WeightTransfer];

impl KvCache {
    fn request_bytes(&self) -> u64 {
        (self.bytes as f64 / self.requests) as u64
    }
}

impl Rehearsal {
    pub fn refusal(&self) -> Option<Refusal> {
        Refusal::parse(&self.failure.as_ref()?.text)
    }

    /// The bytes on each device that the engine lacks to start. It is negative if there are some to spare.
    pub fn engine_shortfall(&self) -> Option<i64> {
        Some(match self.refusal() {
            Some(Refusal::NoCache(_)) => self.engine_memory.lacking as i64,
            Some(Refusal::ShortCache { needed, available, .. }) => needed as i64 - available as i64,
            Some(Refusal::Occupied { free, wanted }) => wanted as i64 - free as i64,
            None => {
                self.kv_cache.filter(|it| it.requests >= 1.0).map(|it| it.request_bytes() as i64 - it.bytes as i64)?
            }
        })
    }

    /// The verdict and its reason, if the engine does not start or only just does.
    pub(super) fn engine_verdict(&self, device: &Need) -> Option<(Verdict, String)> {
        let shortfall = self.engine_shortfall()?;
        let (below, above) = (device.need_bytes - device.low_bytes(), device.high_bytes() - device.need_bytes);
        let close = format!("it is too close to call, by {}", format_size(shortfall.unsigned_abs()));
        match self.refusal() {
            Some(it @ Refusal::NoCache(_)) => Some((Verdict::DoesNotFit, it.summary())),
            Some(it) if shortfall > below as i64 => Some((Verdict::DoesNotFit, it.summary())),
            Some(it) => Some((Verdict::Unknown, format!("{close}; in the rehearsal, {}", it.summary()))),
            None => (shortfall + above as i64 > 0).then(|| {
                (Verdict::Unknown, format!("{close}; the KV cache only just holds one request of the full length"))
            }),
        }
    }

    /// What these phases need at their peak, with all that lies outside PyTorch's allocator.
    fn need_in(&self, device: &Need, is_wanted: impl Fn(Phase) -> bool) -> Option<u64> {
        let peak = self.peak_on(&device.name)?;
        let most = peak.phase_peaks.iter().filter(|it| is_wanted(it.0)).map(|it| it.1).max()?;
        Some(most + device.bill.bytes(&[Use::Context]))
    }

    /// The lowest and highest shares of the device that would work. Any change of the share goes to the KV cache. The
    /// cache must hold one request, and leave room for the fullest phase in which the engine is awake.
    fn share_range(&self, engine: &Engine, device: &Need) -> Option<[f64; 2]> {
        let (total, safe) = (device.limit_bytes? as f64, device.safe_bytes()? as f64);
        let awake = match device.bill.bytes(&[Use::KvCache]) {
            0 if device.may_be_over() => return None,
            0 => self.need_in(device, |it| ENGINES_PHASES.contains(&it))?,
            _ => device.least_bytes(),
        };
        let low = engine.share + (self.engine_shortfall()? as f64 + total - safe) / total;
        let high = engine.share + (safe - awake as f64) / total;
        Some([(100.0 * low).ceil() / 100.0, (100.0 * high).floor().min(100.0) / 100.0]).filter(|it| it[0] <= it[1])
    }

    pub(super) fn serving(&self, device: &Need) -> Option<Serving> {
        let engine = self.engine.as_ref()?;
        let cache = self.kv_cache.unwrap_or(KvCache { bytes: 0, requests: 0.0 });
        let has_trainer = self.steps.run > 0;
        let phases = [
            ("generation", self.need_in(device, |it| it == Phase::Generation)),
            ("weight transfer", self.need_in(device, |it| it == Phase::WeightTransfer)),
            ("training", self.need_in(device, |it| it != Phase::Loading && !ENGINES_PHASES.contains(&it))),
        ];
        let phases = phases.into_iter().filter_map(|(name, bytes)| Some((name.to_owned(), bytes?)));
        Some(Serving {
            engine: engine.name,
            max_length: engine.max_length,
            weights_bytes: self.engine_memory.weights,
            activation_bytes: self.engine_memory.activations,
            graph_bytes: self.engine_memory.graphs,
            kv_cache_bytes: cache.bytes,
            kv_cache_tokens: (cache.requests * engine.max_length as f64).round() as u64,
            max_concurrency: (100.0 * cache.requests).round() / 100.0,
            is_short: self.engine_verdict(device).is_some(),
            phases: phases.filter(|_| has_trainer).collect(),
            share_range: self.share_range(engine, device).filter(|_| has_trainer),
        })
    }
}
