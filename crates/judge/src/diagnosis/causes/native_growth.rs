//! A C library grows, in memory that no Python object and no PyTorch allocator shows.

use crate::diagnosis::fixes::{call_at, fix_for_native};
use crate::diagnosis::situation::{
    DeviceGrowth, Diagnosis, Holder, MIN_HOLDER_SHARE, Part, ProcessGrowth, Remainder, Rule, grown,
};
use crate::record::finding::CauseKind;

pub const KIND: CauseKind = CauseKind::named("native_growth");

/// Native growth is found by ruling out other causes, so it must be at least this share of the process's growth.
const MIN_SHARE: f64 = 0.4;
/// Python objects that have no single holder may explain at most this share of that growth.
const MAX_UNNAMED_SHARE: f64 = 0.5;
/// A census gives only a lower bound for garbage, so the garbage must be under this share of the growth.
const MAX_GARBAGE_SHARE: f64 = 0.2;

const FIX: &str = "find the C library that the job calls repeatedly, and close or free what it returns; or run it in \
    a worker that you restart";
const FIX_HANDLES: &str = "each item that you keep may own memory in a C library: close it when done, keep only the \
    plain values that you need from it, or create it on demand";
const FIX_DEVICE: &str = "look for what the job creates repeatedly outside PyTorch's allocator: process groups, \
    CUDA graphs, compiled kernels, handles";

pub struct NativeGrowth;

impl Rule for NativeGrowth {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn needs_line(&self) -> bool {
        true
    }

    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let growth = rest.confirmed().filter(|growth| growth.is_thorough())?;
        let unnamed = growth.share_of(|census| Some(census.python_bytes()))? - (1.0 - rest.fraction);
        let garbage = growth.later.garbage.as_ref()?.bytes as f64 / growth.gained;
        let is_native = rest.fraction >= MIN_SHARE
            && unnamed < MAX_UNNAMED_SHARE * rest.fraction
            && garbage < MAX_GARBAGE_SHARE
            && !rest.is_mostly_shared()
            && call_at(growth.one_statement()).is_none();
        let handles = handles(growth);
        let hint =
            handles.as_ref().map(|it| format!(" (`{}` is also growing, and may keep that memory alive)", it.path));
        let hint = hint.unwrap_or_default();
        let calling = growth.context.growth_site(growth.later.pid).and_then(|site| site.calling);
        let packages = handles.iter().flat_map(|it| &it.lineage).map(|node| node.package.as_str());
        let fix = calling.as_deref().into_iter().chain(packages).find_map(fix_for_native);
        let fix = fix.unwrap_or(if handles.is_some() { FIX_HANDLES } else { FIX });
        let library = calling.as_deref().and_then(|it| it.split('.').next()).map(|it| format!(", in calls to `{it}`"));
        let library = library.unwrap_or_default();
        let words =
            move |who: &str, rate: &str| format!("{who} gains {rate} that no Python object shows{library}{hint}");
        is_native.then(|| Part::new(KIND, rest.fraction, fix, words))
    }

    fn device_growth(&self, growth: &DeviceGrowth) -> Vec<Diagnosis> {
        // Only a fresh report tells PyTorch's memory from the rest.
        let is_told_apart = !growth.latest.allocators.is_empty() && !growth.latest.stale;
        let words = |gains| format!("the job's memory on {} outside PyTorch's allocator gains {gains}", growth.pool);
        Vec::from_iter(is_told_apart.then(|| growth.part(KIND, growth.beside_allocators, FIX_DEVICE, words)))
    }
}

/// A variable of the user's that gains small items, which may be handles to the native memory.
fn handles<'a>(growth: &ProcessGrowth<'a>) -> Option<Holder<'a>> {
    let small = grown(growth.earlier, growth.later, 1.0).into_iter();
    let small = small.filter(|it| it.accumulates && it.gained < MIN_HOLDER_SHARE * growth.gained && it.node.stage == 0);
    small.max_by(|a, b| a.gained.total_cmp(&b.gained))
}
