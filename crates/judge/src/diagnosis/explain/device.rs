//! Explaining a device's growth, and its OOM errors.

use super::rank::ranked;
use crate::common::pool::PoolId;
use crate::diagnosis::causes::{self, RULES};
use crate::diagnosis::situation::{Context, DeviceGrowth, DeviceOom, Diagnosis, circumstances, need};
use crate::record::devices::{DeviceError, DeviceSpill};

/// The causes of a device's growth, largest first.
pub fn device_growth(context: Context, pool: &PoolId) -> Vec<Diagnosis> {
    let Some(growth) = DeviceGrowth::of(context, pool) else { return Vec::new() };
    let mut all = ranked(RULES.iter().flat_map(|rule| rule.device_growth(&growth)).collect());
    all.iter_mut().take(1).for_each(|first| first.cause.need = need::at_last_step(context, pool));
    in_pool(pool, all)
}

/// The causes of an OOM error, largest waste first. If nothing was wasted, it says why the work needed more.
pub fn device_error(context: Context, error: &DeviceError) -> Vec<Diagnosis> {
    let oom = DeviceOom::of(context, error);
    if let Some(refusal) = error.refusal {
        let mut diagnosis = causes::for_refusal(refusal);
        diagnosis.cause.bill = oom.bill();
        return in_pool(&error.pool, vec![context.blame(Some(error.pid), diagnosis)]);
    }
    let mut wasted: Vec<_> = RULES.iter().filter_map(|rule| rule.device_waste(&oom)).collect();
    wasted.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut all: Vec<_> = wasted.into_iter().map(|(_, diagnosis)| diagnosis).collect();
    if all.is_empty() {
        all.extend(RULES.iter().find_map(|rule| rule.device_need(&oom)));
    }
    if let Some(first) = all.first_mut() {
        first.cause.summary += &format!(". {}", oom.request());
        first.cause.bill = oom.bill();
        first.cause.during = circumstances::at_the_end(context, Some(error.pid), error.site.as_ref());
    }
    let place = |diagnosis: Diagnosis| context.blame(Some(error.pid), diagnosis.allocated_at(error.site.clone()));
    in_pool(&error.pool, all.into_iter().map(place).collect())
}

/// Why the work needed more than the device has, as if its first spill had been an error.
pub fn device_spill(context: Context, DeviceSpill { pool, pid, step, site, .. }: &DeviceSpill) -> Vec<Diagnosis> {
    let error = DeviceError { pool: pool.clone(), pid: *pid, step: *step, ..DeviceError::default() };
    let oom = DeviceOom::of(context, &error);
    let waste = RULES.iter().filter_map(|rule| rule.device_waste(&oom)).max_by(|a, b| a.0.total_cmp(&b.0));
    let diagnosis = waste.map(|(_, it)| it).or_else(|| RULES.iter().find_map(|rule| rule.device_need(&oom)));
    in_pool(pool, Vec::from_iter(diagnosis.map(|it| context.blame(Some(*pid), it.allocated_at(site.clone())))))
}

fn in_pool(pool: &PoolId, mut all: Vec<Diagnosis>) -> Vec<Diagnosis> {
    all.iter_mut().for_each(|diagnosis| diagnosis.cause.pool = pool.clone());
    all
}
