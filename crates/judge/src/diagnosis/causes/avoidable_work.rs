//! A device ran out during avoidable work: an autograd graph built in inference, or a call that has a cheaper form.

use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{BLAME_SHARE, DeviceOom, Diagnosis, Rule};
use crate::diagnosis::waste::{FIX_NO_GRAD, OVERSIZED_OPERATION, UNUSED_GRAPH};
use crate::record::bill::Use;
use crate::record::finding::CauseKind;

pub struct AvoidableWork;

impl Rule for AvoidableWork {
    fn kind(&self) -> CauseKind {
        OVERSIZED_OPERATION
    }

    fn is_leak(&self) -> bool {
        false
    }

    fn device_need(&self, oom: &DeviceOom) -> Option<Diagnosis> {
        let (error, roles) = (oom.error, oom.error.roles.unwrap_or_default());
        let activations = oom.bill().map_or(0, |it| it.bytes(&[Use::Activations])) as f64;
        if roles.evaluating_with_gradients && !oom.was_steady() && oom.is_decisive(activations, BLAME_SHARE) {
            let summary = format!("autograd keeps {} of activations for a model in `eval()` mode", size(activations));
            return Some(Diagnosis::new(
                UNUSED_GRAPH,
                summary,
                format!("{FIX_NO_GRAD}, unless you need its gradients"),
            ));
        }
        // Any call can happen to be the one that fails, so blame this one only if it took much of the device.
        let taken = error.allocated_bytes.saturating_sub(roles.total()) + error.request_bytes.unwrap_or(0);
        let work = error.work.filter(|_| taken as f64 >= BLAME_SHARE * oom.limit)?;
        let summary = format!("{} on {}", work.summary(), error.pool);
        Some(Diagnosis::new(work.kind(), summary, oom.or_raise_fraction(work.fix())))
    }
}
