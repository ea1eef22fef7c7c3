//! A brief run of each target, from fixed seeds.
#![cfg(target_os = "linux")]

use memwarden_fuzz::{TARGETS, mutate};

const TRIES: u64 = 400;

#[test]
fn no_reader_fails_on_damaged_input() {
    for target in TARGETS {
        let seeds = target.seeds();
        assert!(seeds.iter().all(|seed| (target.run)(seed)), "a seed of {} was not understood", target.name);
        let damaged =
            |number: u64| mutate(&seeds[number as usize % seeds.len()], &mut fastrand::Rng::with_seed(number));
        let understood = (0..TRIES).filter(|&number| (target.run)(&damaged(number))).count() as u64;
        assert!((TRIES / 20..TRIES).contains(&understood), "{}: {understood} of {TRIES} understood", target.name);
    }
}
