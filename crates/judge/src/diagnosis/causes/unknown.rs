//! No other rule has enough evidence. This one reports what was seen and what is missing, instead of guessing.

use crate::diagnosis::fixes::call_at;
use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{
    Context, Crashed, DeviceGrowth, DeviceOom, Diagnosis, HostGrowth, Part, Remainder, Rule,
};
use crate::record::evidence::{Census, CrashKind};
use crate::record::finding::CauseKind;

const KIND: CauseKind = CauseKind::UNKNOWN;

const FIX: &str = "if this is a Python job, try it under `memwarden run --diagnose`, which looks for the cause sooner";
const FIX_IN_TRIAL: &str =
    "if this is a Python job, run it for longer, or under a larger limit, which leaves more memory for a census";
const FIX_CYCLES: &str = "try `gc.collect()` between rounds of work, in case reference cycles hold the memory; ";
const FIX_KERNEL: &str = "look for sockets, pipes, files or mappings that are never closed";
const FIX_OPEN_FILES: &str = "close files when done (`with open(...)`), or raise `ulimit -n`";
const FIX_DEVICE: &str = "look for tensors kept from step to step; `torch.cuda.memory._record_memory_history()` shows \
                          where they were made";

pub struct Unknown;

impl Rule for Unknown {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn claims_unseen_growth(&self, _: &HostGrowth) -> bool {
        true
    }

    fn host_growth(&self, growth: &HostGrowth, unseen: f64) -> Vec<Diagnosis> {
        let kernel = |gains| format!("the kernel's own memory (page tables, sockets, open files) gains {gains}");
        let unclaimed = |gains| format!("pages copied after a fork, or other programs, gain {gains}");
        vec![
            growth.part(KIND, growth.rates.kernel, FIX_KERNEL, kernel),
            growth.part(KIND, unseen, fix(growth.context), unclaimed),
        ]
    }

    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let why = match rest.censuses {
            None => "memwarden could not inspect the process, or had no time to inspect it twice",
            Some(growth) if !growth.confirmed => return None,
            Some(growth) => match growth.later.stages {
                0 => "the census ran out of its time or memory budget before it had measured all your variables",
                Census::USER_STAGE => {
                    "your variables don't hold that memory, and memwarden did not measure every library's variables"
                }
                _ if growth.later.garbage.is_none() => {
                    "no variable holds that memory, and memwarden could not check for reference cycles"
                }
                _ => "memwarden inspected the process, but could not tell what holds that memory",
            },
        };
        let may_be_cycles = rest.censuses.is_some_and(|it| it.later.stages > 0 && it.later.garbage.is_none());
        // Even if the census was incomplete, the stack may show a call that is known to take memory.
        let site =
            rest.context.growth_site(rest.grower.pid).filter(|_| rest.censuses.is_some_and(|it| !it.is_thorough()));
        if let Some((call, name)) =
            call_at(site.as_ref()).filter(|it| !it.is_guess()).zip(site.and_then(|it| it.within))
        {
            let words = move |who: &str, rate: &str| format!("{who} gains {rate}, within `{name}` ({why})");
            return Some(Part::new(KIND, rest.fraction, call.fix, words));
        }
        let fix = format!("{}{}", if may_be_cycles { FIX_CYCLES } else { "" }, fix(rest.context));
        Some(Part::new(KIND, rest.fraction, fix, move |who, rate| format!("{who} gains {rate} ({why})")))
    }

    fn crash(&self, crashed: &Crashed) -> Option<Diagnosis> {
        if crashed.crash.kind == CrashKind::TooManyOpenFiles {
            let summary = format!("{} ran out of file descriptors, not of memory", crashed.who());
            return Some(Diagnosis::new(KIND, summary, FIX_OPEN_FILES));
        }
        Some(crashed.diagnosis(KIND, crashed.refusal()?, fix(crashed.context)))
    }

    fn device_growth(&self, growth: &DeviceGrowth) -> Vec<Diagnosis> {
        let words = |gains| format!("the job is taking no steps, but its memory on {} gains {gains}", growth.pool);
        Vec::from_iter(growth.latest.stale.then(|| growth.part(KIND, growth.beside_allocators, FIX_DEVICE, words)))
    }

    fn device_waste(&self, oom: &DeviceOom) -> Option<(f64, Diagnosis)> {
        let gain = oom.live_gain.filter(|_| oom.holder.is_none())?;
        let summary = format!(
            "live tensors on {} grew by {}; memwarden found no variable that holds them",
            oom.error.pool,
            size(gain)
        );
        Some((gain, Diagnosis::new(KIND, summary, FIX_DEVICE)))
    }
}

fn fix(context: Context) -> &'static str {
    if context.evidence.is_trial { FIX_IN_TRIAL } else { FIX }
}
