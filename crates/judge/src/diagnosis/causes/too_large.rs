//! The job never fitted: it ran out before any steady state.

use crate::diagnosis::fixes::{Call, call_at};
use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{
    Crashed, DeviceOom, Diagnosis, Holder, Part, ProcessGrowth, Remainder, Rule, SuddenRise,
};
use crate::diagnosis::waste::TOO_LARGE;
use crate::record::finding::CauseKind;

pub const KIND: CauseKind = TOO_LARGE;

/// With this share of a device in weights, gradients and optimizer state, a smaller batch would hardly help.
const MODEL_SHARE: f64 = 0.6;

/// A statement is blamed only for the greater part of a process's growth.
const MIN_STATEMENT_SHARE: f64 = 0.5;

const FIX: &str = "ask for more memory, or work on the data in pieces";
const FIX_MODEL: &str = "shard or offload the model (FSDP, ZeRO), or hold it in a smaller dtype";
const FIX_WEIGHTS: &str = "hold the weights in a smaller dtype, quantize them, or spread them over more devices";
const FIX_BATCH: &str = "lower the batch size (accumulate gradients to keep the effective batch size)";
const FIX_INFERENCE: &str = "give the model fewer or shorter inputs at a time";

pub struct TooLarge;

impl Rule for TooLarge {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn is_leak(&self) -> bool {
        false
    }

    fn process_growth(&self, growth: &ProcessGrowth) -> Vec<Part> {
        let part = |holder: &Holder| {
            let (fix, held) = (growth.loading_into(holder)?.fix, size(holder.node.bytes.min(growth.later.used) as f64));
            let words = move |who: &str, rate: &str| format!("one call in {who} has loaded {held}, and gains {rate}");
            Some(Part::new(KIND, holder.gained / growth.gained, fix, words))
        };
        growth
            .holders
            .iter()
            .filter(|it| !it.is_graph())
            .filter_map(|it| result(growth, it).or_else(|| part(it)))
            .collect()
    }

    /// No variable holds a statement's result until the statement ends, so a census can't name it.
    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let growth = rest.confirmed().filter(|it| it.later.stages > 0 && rest.fraction >= MIN_STATEMENT_SHARE)?;
        let call = call_at(Some(growth.one_statement()?));
        let words = |who: &str, rate: &str| format!("one statement in {who} is still running, and gains {rate}");
        let part = Part::new(KIND, rest.fraction, call.map_or(FIX, |call| call.fix), words);
        Some(Part { yields_to_line: call.is_none_or(Call::is_guess), is_held_by_target: true, ..part })
    }

    fn sudden_rise(&self, rise: &SuddenRise) -> Option<Diagnosis> {
        let (who, limit) = (rise.who(), size(rise.ceiling));
        let summary = format!("{who} took the job past its limit of {limit} before it reached a steady state");
        let diagnosis = rise.diagnosis(KIND, summary, FIX);
        rise.steady_level.is_none().then_some(diagnosis)
    }

    fn crash(&self, crashed: &Crashed) -> Option<Diagnosis> {
        let summary = crashed.refusal().filter(|_| !crashed.had_stepped() && !crashed.was_forecast)?;
        Some(crashed.diagnosis(KIND, summary, FIX))
    }

    fn device_need(&self, oom: &DeviceOom) -> Option<Diagnosis> {
        let error = oom.error;
        let model_bytes = error.roles.unwrap_or_default().total() as f64;
        let is_model = model_bytes >= MODEL_SHARE * oom.limit || error.in_optimizer || error.in_model_setup;
        let fix = oom.with_rehearsal(&match error.roles.unwrap_or_default() {
            roles if is_model && roles.is_inference => FIX_WEIGHTS.to_owned(),
            _ if is_model => FIX_MODEL.to_owned(),
            roles if roles.is_inference => FIX_INFERENCE.to_owned(),
            roles if roles.has_checkpointing => FIX_BATCH.to_owned(),
            _ => format!("{FIX_BATCH}, or checkpoint activations"),
        });
        let summary = format!("{} ran out before the job reached a steady state", error.pool);
        (!oom.was_steady()).then(|| Diagnosis::new(KIND, summary, fix))
    }
}

/// Explains an array that a library function is filling. It blames the call, since the variable is not the user's.
fn result(growth: &ProcessGrowth, holder: &Holder) -> Option<Part> {
    let full = holder.full_bytes().filter(|_| holder.is_result_of_call())?;
    let call = call_at(growth.context.growth_site(growth.later.pid).as_ref());
    let (function, array) = (holder.node.scope.clone(), size(full));
    let words = move |who: &str, rate: &str| format!("`{function}` in {who} is filling an array of {array}, at {rate}");
    Some(Part {
        yields_to_line: call.is_none_or(Call::is_guess),
        is_harmless: growth.room_for(holder).is_some_and(|room| full <= room),
        ..Part::new(KIND, holder.gained / growth.gained, call.map_or(FIX, |call| call.fix), words)
    })
}
