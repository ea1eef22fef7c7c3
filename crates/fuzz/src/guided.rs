//! libFuzzer's way in. `FUZZ_TARGET` names the target.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use memwarden_fuzz::{TARGETS, Target, mutate};
use std::sync::LazyLock;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET must name a target")
});
static SEEDS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| TARGET.seeds());

fuzz_target!(|input: &[u8]| {
    (TARGET.run)(input);
});

fuzz_mutator!(|buffer: &mut [u8], length: usize, most: usize, seed: u32| {
    let rng = &mut fastrand::Rng::with_seed(seed.into());
    let changed = match rng.u8(..10) {
        0 => mutate(&SEEDS[rng.usize(..SEEDS.len())], rng),
        1..4 => return fuzzer_mutate(buffer, length, most),
        _ => mutate(&buffer[..length], rng),
    };
    let length = changed.len().min(most);
    buffer[..length].copy_from_slice(&changed[..length]);
    length
});
