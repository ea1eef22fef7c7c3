//! What a device says of itself. PyTorch chooses kernels, and so temporaries, by these.

use crate::context::card_of;
use crate::export::{Out, Status, put, put_text};
use crate::machine::{self, MACHINE};
use std::ffi::{c_char, c_int};

/// An attribute's number, its value, and its offset in `cudaDeviceProp` in CUDA 12 and in CUDA 13.
type Property = (c_int, c_int, [usize; 2]);
/// The size of that structure, and the offsets in it that both versions share.
const PROPERTIES_BYTES: [usize; 2] = [1032, 1008];
const UUID_AT: usize = 256;
const TOTAL_BYTES_AT: usize = 288;

fn properties(card: usize) -> Vec<Property> {
    let (threads, blocks, shared) = MACHINE.limits();
    vec![
        (1, 1024, [320; 2]),
        (2, 1024, [324; 2]),
        (3, 1024, [328; 2]),
        (4, 64, [332; 2]),
        (5, c_int::MAX, [336; 2]),
        (6, 65535, [340; 2]),
        (7, 65535, [344; 2]),
        (8, 48 << 10, [296; 2]),
        (10, 32, [308; 2]),
        (12, 65536, [304; 2]),
        (16, MACHINE.multiprocessors, [388, 384]),
        (19, 1, [400, 392]),
        (33, card as c_int, [584, 568]),
        (37, 5120, [612, 592]),
        (38, 40 << 20, [616, 596]),
        (39, threads, [624, 604]),
        (41, 1, [604, 588]),
        (75, MACHINE.capability / 10, [360; 2]),
        (76, MACHINE.capability % 10, [364; 2]),
        (81, (shared + 1) << 10, [640, 624]),
        (82, 65536, [648, 632]),
        (95, 1, [688, 668]),
        (97, shared << 10, [696, 672]),
        (106, blocks, [712, 688]),
        (111, if MACHINE.capability >= 80 { 1024 } else { 0 }, [720, 696]),
        (115, 1, [744, 720]),
    ]
}

fn describe(out: *mut u8, device: c_int, version: usize) -> Result<(), Status> {
    let (card, mut bytes) = (card_of(device)?, vec![0; PROPERTIES_BYTES[version]]);
    let mut write = |at: usize, value: &[u8]| bytes[at..at + value.len()].copy_from_slice(value);
    write(0, &MACHINE.name.as_bytes()[..MACHINE.name.len().min(UUID_AT - 1)]);
    write(UUID_AT, &machine::uuid(card));
    write(TOTAL_BYTES_AT, &MACHINE.bytes.to_le_bytes());
    properties(card).into_iter().for_each(|(_, value, offsets)| write(offsets[version], &value.to_le_bytes()));
    // SAFETY: the caller's structure is of this version, and so of this size.
    unsafe { out.copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

/// Clock rates are not zero, since callers divide by them. An unknown attribute reads as a feature that is absent.
pub fn value_of(number: c_int, card: usize) -> c_int {
    const CLOCKS: [c_int; 2] = [13, 36];
    const VIRTUAL_MEMORY: c_int = 102;
    const FILE_HANDLES: c_int = 103;
    const MULTICAST: c_int = 132;
    let has_feature =
        [VIRTUAL_MEMORY, FILE_HANDLES].contains(&number) || (number == MULTICAST && MACHINE.has_multicast());
    let known = properties(card).into_iter().find(|property| property.0 == number);
    known.map_or(if CLOCKS.contains(&number) { 1_400_000 } else { has_feature.into() }, |it| it.1)
}

fn attribute(out: Out<c_int>, number: c_int, device: c_int) -> Result<(), Status> {
    put(out, value_of(number, card_of(device)?))
}

export!(
    fn cudaGetDeviceProperties_v2(out: *mut u8, device: c_int) {
        describe(out, device, 0)
    }
    fn cudaGetDeviceProperties(out: *mut u8, device: c_int) {
        describe(out, device, 1)
    }
    fn cudaDeviceGetAttribute(out: Out<c_int>, number: c_int, device: c_int) {
        attribute(out, number, device)
    }
    fn cuDeviceGetAttribute(out: Out<c_int>, number: c_int, device: c_int) {
        attribute(out, number, device)
    }
    fn cuDeviceGetName(out: *mut c_char, capacity: c_int) {
        put_text(out, capacity as usize, &MACHINE.name)
    }
    fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: c_int) {
        put(out, machine::uuid(card_of(device)?))
    }
    fn cuDeviceTotalMem_v2(out: Out<u64>) {
        put(out, MACHINE.bytes)
    }
    fn cuDeviceComputeCapability(major: Out<c_int>, minor: Out<c_int>) {
        put(major, MACHINE.capability / 10).and(put(minor, MACHINE.capability % 10))
    }
    fn cudaDeviceGetPCIBusId(out: *mut c_char, capacity: c_int, device: c_int) {
        put_text(out, capacity as usize, &format!("0000:{:02X}:00.0", card_of(device)?))
    }
);
alias! { cuDeviceGetPCIBusId = cudaDeviceGetPCIBusId }
