//! Projects the growth that a rehearsal saw to the job's last step.

use super::finding::Series;
use memwarden_judge::common::growth::{Levels, floor_rate};

/// With checkpointing, about this share of the activations is left.
pub const CHECKPOINTED_SHARE: f64 = 0.15;
/// This many readings are skipped as start-up, which creates the optimizer's state and runs the first long batch.
const START_UP: usize = 2;
const MIN_READINGS: usize = 4;
/// The host's heap grows for a while in any job. Growth counts only if it reaches both this rate per reading and this
/// total gain.
const MIN_HOST_RATE: f64 = 128.0 * 1024.0;
const MIN_HOST_GAIN: f64 = 16.0 * 1024.0 * 1024.0;
/// Growth counts as steady if its slowest third rose by at least this share of what its fastest third did.
const MIN_STEADINESS: f64 = 0.4;

/// Returns the growth in bytes per step or batch, if it is steady. The growth may have begun late in the series.
pub fn rate(series: &Series) -> Option<f64> {
    let readings = series.readings.get(START_UP..)?;
    let later = [2, 4].map(|parts| readings.len() / parts).into_iter().filter(|count| *count >= 2 * MIN_READINGS);
    let mut counts = [readings.len()].into_iter().chain(later);
    let rate = counts.find_map(|count| steady_rate(&readings[readings.len() - count..], series.card.is_none()))?;
    Some(rate / series.stride as f64)
}

/// Whether memory is still rising in the last readings. With too few readings to tell, it is assumed to be.
pub fn is_rising(series: &Series) -> bool {
    let noise = if series.card.is_none() { MIN_HOST_RATE as u64 } else { 0 };
    match series.readings[..] {
        [.., first, middle, last] => rate(series).is_some() || (middle > first + noise && last > middle + noise),
        _ => true,
    }
}

/// What has been added since the start-up.
pub fn gain(series: &Series) -> u64 {
    let readings = series.readings.get(START_UP..).unwrap_or_default();
    readings.last().zip(readings.first()).map_or(0, |(last, first)| last.saturating_sub(*first))
}

/// Returns the growth in bytes per reading, if it is steady.
fn steady_rate(readings: &[u64], is_host: bool) -> Option<f64> {
    let readings = Some(readings).filter(|it| it.len() >= MIN_READINGS)?;
    let third = (readings.len() - 1) / 3;
    let levels = Levels::new((0..4).rev().map(|back| readings[readings.len() - 1 - back * third] as f64).collect())?;
    let points: Vec<_> = readings.iter().enumerate().map(|(index, bytes)| (index as f64, *bytes as f64)).collect();
    let rate = floor_rate(&points);
    let is_steady = levels.smallest_rise() > 0.0 && levels.smallest_rise() >= MIN_STEADINESS * levels.largest_rise();
    let is_noise = is_host && (rate < MIN_HOST_RATE || levels.gain() < MIN_HOST_GAIN);
    (is_steady && rate > 0.0 && !is_noise).then_some(rate)
}

#[cfg(test)]
mod tests {
    use super::super::finding::Phase;
    use super::*;
    use proptest::prelude::*;

    fn on_device(readings: Vec<u64>) -> Option<f64> {
        rate(&Series { phase: Phase::Forward, card: Some(0), readings, stride: 1, done: 0, left: Some(0) })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_leak_is_measured_whatever_the_start_up(step in 512..1u64 << 30, count in 6..300u64, base in 0..1u64 << 36) {
            let readings = (0..count).map(|index| index * step + if index < 2 { 0 } else { base }).collect();
            prop_assert_eq!(on_device(readings), Some(step as f64));
        }

        #[test]
        fn a_jump_and_a_filled_window_are_no_growth(count in 9..300u64, at in 0.0..0.6f64) {
            let at = (at * count as f64) as u64;
            prop_assert_eq!(on_device((0..count).map(|index| u64::from(index > at) << 30).collect()), None);
            prop_assert_eq!(on_device((0..count).map(|index| index.min(at) << 20).collect()), None);
        }
    }
}
