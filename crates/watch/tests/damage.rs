//! A recording that is cut or corrupted still opens, with all its whole events.

use memwarden_watch::recording::{Reader, summarise};
use proptest::prelude::*;
use tempfile::NamedTempFile;

const RECORDING: &[u8] = include_bytes!("../../../tests/run/format-1/leak.jsonl");

fn written(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn first_line_end() -> usize {
    RECORDING.iter().position(|&byte| byte == b'\n').unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn cut_at_any_byte(length in first_line_end()..RECORDING.len()) {
        let whole = RECORDING[..=length].iter().filter(|&&byte| byte == b'\n').count();
        let file = written(&RECORDING[..length]);
        prop_assert_eq!(Reader::open(file.path()).unwrap().count(), whole);
        summarise(file.path(), |_, _| {}).unwrap();
    }

    #[test]
    fn with_any_bytes_changed(changes in prop::collection::vec((first_line_end() + 1..RECORDING.len(), prop_oneof![b'0'..=b'9', any::<u8>()]), 1..20)) {
        let mut bytes = RECORDING.to_vec();
        changes.iter().for_each(|&(at, byte)| bytes[at] = byte);
        let file = written(&bytes);
        let lines = RECORDING.iter().filter(|&&byte| byte == b'\n').count();
        prop_assert!(Reader::open(file.path()).unwrap().count() + 2 * changes.len() >= lines);
        summarise(file.path(), |_, _| {}).unwrap();
    }
}
