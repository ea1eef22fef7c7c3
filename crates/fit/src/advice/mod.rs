//! Settings that may make a job fit, cheapest first. Each is named as the job's framework names it.

mod change;
mod engines;
mod estimates;

pub use change::{Change, Setting, Value};
pub use estimates::{finish, headroom};

use super::finding::{Framework, Phase};
use super::gpus::Gpu;
use super::projection::CHECKPOINTED_SHARE;
use super::rehearsal::Rehearsal;
use memwarden_judge::common::flags::{self, Flag};
use memwarden_judge::common::pool::PoolId;
use memwarden_judge::record::answer::{Answer, Need};
use memwarden_judge::record::bill::Use;

/// A change that saves less than this share of the need is not worth naming.
const MIN_SAVING: f64 = 0.02;

struct Adviser<'a> {
    rehearsal: &'a Rehearsal,
    need: &'a Need,
    command: &'a [String],
    /// The largest need that would surely fit.
    limit: u64,
    phase: Phase,
    /// Removing the job's wasted memory would be enough to make it fit.
    is_explained: bool,
}

impl Adviser<'_> {
    fn bytes(&self, uses: &[Use]) -> u64 {
        self.need.bill.bytes(uses)
    }

    /// Estimates the need if `bytes` are saved at the peak. It is at least the peak of each `unchanged` phase.
    fn saving(&self, bytes: u64, unchanged: &[Phase]) -> u64 {
        let peaks = self.rehearsal.peak_on(&self.need.name).into_iter().flat_map(|it| &it.phase_peaks);
        let other = peaks.filter(|it| unchanged.contains(&it.0)).map(|it| it.1 + self.bytes(&[Use::Context])).max();
        self.need.need_bytes.saturating_sub(bytes).max(other.unwrap_or(0))
    }

    fn change(&self, setting: Setting, value: Value, words: &str, estimate_bytes: u64) -> Change {
        let settings = [(setting, (Some(value), words.to_owned()))].into();
        Change { settings, command: self.command.to_vec(), estimate_bytes, ..Change::default() }
    }

    /// Changes a number on the command line if it is given there. Otherwise the agent sets it.
    fn number(&self, setting: Setting, flag: Option<Flag>, new: u64, words: String, estimate: u64) -> Change {
        let mut change = self.change(setting, Value::Number(new), &words, estimate);
        if let Some(flag) = flag {
            flag.set(&mut change.command, new);
            change.settings.insert(setting, (None, flag.with(new)));
        }
        change
    }

    fn is_transformers(&self) -> bool {
        self.rehearsal.trainer.framework == Framework::Transformers
    }

    fn expandable_segments(&self) -> Option<Change> {
        let words = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True";
        let estimate = self.saving(self.bytes(&[Use::Cache]), &[]);
        // A full device always has some cached memory. If waste explains the excess, the cache is not to blame.
        (estimate <= self.limit && !self.is_explained)
            .then(|| self.change(Setting::ExpandableSegments, Value::Flag(true), words, estimate))
    }

    /// Returns the largest divisor of the batch size `size` that is estimated to fit, with its estimated need. If even
    /// a batch of 1 is over the limit, the divisor is the one with the lowest estimate.
    fn smaller(&self, size: u64, unchanged: &[Phase]) -> Option<(u64, u64)> {
        let scales = self.bytes(&[Use::Activations, Use::Logits, Use::Temporaries, Use::Other, Use::Cache]);
        let estimate = |new: u64| self.saving((scales as f64 * (1.0 - new as f64 / size as f64)) as u64, unchanged);
        let mut divisors = (1..=size / 2).rev().filter(|new| size.is_multiple_of(*new));
        let new = divisors.find(|new| estimate(*new) <= self.limit.max(estimate(1)))?;
        Some((new, estimate(new)))
    }

    fn evaluation(&self) -> Option<Change> {
        let trainer =
            Some(&self.rehearsal.trainer).filter(|_| self.is_transformers() && self.phase == Phase::Evaluation)?;
        let gathered = self.bytes(&[Use::Growth, Use::Other]) + self.bytes(&[Use::Logits]);
        if trainer.gathers_on_device && gathered > self.bytes(&[Use::Activations]) && self.rehearsal.gathers() {
            let estimate = self.saving(gathered + self.bytes(&[Use::Cache]), &[Phase::Backward, Phase::Optimizer]);
            return Some(self.change(
                Setting::EvalAccumulation,
                Value::Number(1),
                "eval_accumulation_steps=1",
                estimate,
            ));
        }
        let (new, estimate) = self.smaller(trainer.eval_batch_size, &[Phase::Backward, Phase::Optimizer])?;
        Some(self.change(
            Setting::EvalBatchSize,
            Value::Number(new),
            &format!("per_device_eval_batch_size={new}"),
            estimate,
        ))
    }

    fn fused(&self) -> Option<Change> {
        let training = Some(&self.rehearsal.training).filter(|it| it.is_fusable && self.phase == Phase::Optimizer)?;
        let estimate = self.saving(self.bytes(&[Use::Temporaries, Use::Cache]), &[Phase::Forward, Phase::Backward]);
        Some(match self.is_transformers() {
            true => {
                self.change(Setting::Optim, Value::Text("adamw_torch_fused"), "optim=\"adamw_torch_fused\"", estimate)
            }
            false => self.change(
                Setting::Fused,
                Value::Flag(true),
                &format!("{}(..., fused=True)", training.optimizer),
                estimate,
            ),
        })
    }

    fn batch(&self) -> Option<Change> {
        let (trainer, training) = (&self.rehearsal.trainer, &self.rehearsal.training);
        let applies = matches!(self.phase, Phase::Forward | Phase::Backward)
            || (self.phase == Phase::Evaluation && !self.is_transformers());
        let applies_now = |it: &Flag| !it.is_for_evaluation() || !self.phase.is_training();
        let flag = |value| flags::find(self.command, &flags::BATCH_SIZE, value).filter(applies_now);
        let on_command = || flag(None).map(|it| it.value);
        let old = trainer.batch_size.or(training.batch_size).or_else(on_command).filter(|_| applies)?;
        let (new, estimate) = self.smaller(old, &[Phase::Optimizer])?;
        let (setting, words, accumulation) = match trainer.framework {
            Framework::Transformers => (
                Setting::TrainerBatchSize,
                format!("per_device_train_batch_size={new}"),
                Some("gradient_accumulation_steps"),
            ),
            Framework::Lightning => {
                (Setting::BatchSize, format!("DataLoader(batch_size={new})"), Some("accumulate_grad_batches"))
            }
            Framework::Plain => (Setting::BatchSize, format!("DataLoader(batch_size={new})"), None),
        };
        let mut change =
            self.number(setting, flag(Some(old)).filter(|_| !self.is_transformers()), new, words, estimate);
        // The agent makes the change in the rehearsal, but the advice names the key in the user's own file.
        if let Some((configured, (Some(_), words))) =
            self.rehearsal.configured.as_ref().filter(|it| it.value == old).zip(change.settings.get_mut(&setting))
        {
            *words = configured.with(new);
        }
        let steps = trainer.accumulation * (old / new);
        let accumulate = |name| (Setting::Accumulation, (Some(Value::Number(steps)), format!("{name}={steps}")));
        change.settings.extend(accumulation.filter(|_| self.phase.is_training()).map(accumulate));
        Some(Change {
            changes_results: (accumulation.is_none() || training.mixes_samples) && self.phase.is_training(),
            ..change
        })
    }

    fn checkpointed_need(&self) -> u64 {
        let saved = self.bytes(&[Use::Activations]) as f64 * (1.0 - CHECKPOINTED_SHARE);
        self.saving(saved as u64, &[Phase::Optimizer])
    }

    fn checkpointing(&self) -> Option<Change> {
        let applies = self.is_transformers() && !self.rehearsal.trainer.checkpointing && self.phase.is_training();
        let estimate = self.checkpointed_need();
        applies.then(|| self.change(Setting::Checkpointing, Value::Flag(true), "gradient_checkpointing=True", estimate))
    }

    fn precision(&self, gpu: &Gpu) -> Option<Change> {
        let trainer = Some(&self.rehearsal.trainer).filter(|it| !it.is_mixed && self.phase.is_training())?;
        let estimate = self.saving(self.bytes(&[Use::Activations]) / 2, &[Phase::Optimizer]);
        let (setting, value, words) = match (trainer.framework, gpu.capability >= 80) {
            (Framework::Transformers, true) => (Setting::Bf16, Value::Flag(true), "bf16=True"),
            (Framework::Transformers, false) => (Setting::Fp16, Value::Flag(true), "fp16=True"),
            (Framework::Lightning, true) => (Setting::Precision, Value::Text("bf16-mixed"), "precision=\"bf16-mixed\""),
            (Framework::Lightning, false) => (Setting::Precision, Value::Text("16-mixed"), "precision=\"16-mixed\""),
            (Framework::Plain, _) => return None,
        };
        Some(Change { changes_results: true, ..self.change(setting, value, words, estimate) })
    }

    fn lighter_optimizer(&self) -> Option<Change> {
        let applies = self.is_transformers() && self.rehearsal.training.optimizer.contains("Adam");
        let estimate = self.saving(self.bytes(&[Use::Optimizer]), &[]);
        let change = self.change(Setting::Optim, Value::Text("adafactor"), "optim=\"adafactor\"", estimate);
        applies.then_some(Change { changes_results: true, ..change })
    }

    fn workers(&self) -> Option<Change> {
        let old = self.rehearsal.training.workers.max(self.rehearsal.trainer.workers);
        let (new, estimate) = (Some(old / 2).filter(|new| *new > 0)?, self.need.need_bytes / 2);
        let (setting, words) = match self.is_transformers() {
            true => (Setting::TrainerWorkers, format!("dataloader_num_workers={new}")),
            false => (Setting::NumWorkers, format!("DataLoader(num_workers={new})")),
        };
        Some(self.number(setting, flags::find(self.command, &flags::WORKERS, Some(old)), new, words, estimate))
    }
}

fn adviser<'a>(rehearsal: &'a Rehearsal, answer: &'a Answer, command: &'a [String]) -> Option<Adviser<'a>> {
    let need = answer.tightest().filter(|need| need.may_be_over())?;
    // For an inference engine with no trainer beside it, only the engine's own settings apply.
    if need.name.is_device() && answer.serving.as_ref().is_some_and(|it| it.phases.is_empty()) {
        return None;
    }
    let grows = need.bill.bytes(&[Use::Growth]) > 0;
    let phase =
        rehearsal.growing_phase(&need.name).filter(|_| grows).or(rehearsal.peak_on(&need.name).map(|it| it.phase));
    let (limit, phase) = (need.safe_bytes()?, phase.unwrap_or_default());
    // A model that is left in training mode may still only be doing inference.
    let has_backward =
        rehearsal.peak_on(&need.name).is_none_or(|it| it.phase_peaks.iter().any(|it| it.0 == Phase::Backward));
    let phase = if phase == Phase::Forward && !has_backward && rehearsal.training.optimizer.is_empty() {
        Phase::Evaluation
    } else {
        phase
    };
    let is_explained = answer.help.iter().any(|it| it.removes_waste && it.need_bytes <= need.limit_bytes);
    Some(Adviser { rehearsal, need, command, limit, phase, is_explained })
}

/// Returns changes to rehearse. Each should help, though perhaps not enough by itself.
pub fn changes(rehearsal: &Rehearsal, answer: &Answer, command: &[String], gpu: Option<&Gpu>) -> Vec<Change> {
    let for_engine = engines::changes(rehearsal, answer, command);
    let Some(adviser) = adviser(rehearsal, answer, command).filter(|it| !it.leaks()) else { return for_engine };
    let all = match gpu.filter(|_| adviser.need.name != PoolId::Host) {
        None => vec![adviser.workers()],
        Some(gpu) => vec![
            adviser.expandable_segments(),
            adviser.evaluation(),
            adviser.fused(),
            adviser.batch(),
            adviser.checkpointing(),
            adviser.precision(gpu),
            adviser.lighter_optimizer(),
        ],
    };
    let most = adviser.limit.max(((1.0 - MIN_SAVING) * adviser.need.need_bytes as f64) as u64);
    // None of these settings makes the weights smaller, so none helps if the weights alone don't fit.
    let can_help = adviser.bytes(&[Use::Parameters, Use::Context]) < adviser.limit;
    for_engine.into_iter().chain(all.into_iter().flatten().filter(|it| can_help && it.estimate_bytes <= most)).collect()
}

impl Adviser<'_> {
    /// Whether the job keeps memory from each step or batch, in a way that no framework setting stops.
    fn leaks(&self) -> bool {
        let phase = self.rehearsal.growing_phase(&self.need.name);
        let matters = self.need.name == PoolId::Host
            || self.bytes(&[Use::Growth]) >= self.need.need_bytes.saturating_sub(self.limit);
        phase.is_some_and(|phase| {
            matters && (phase != Phase::Evaluation || !self.is_transformers() || self.need.name == PoolId::Host)
        })
    }
}
