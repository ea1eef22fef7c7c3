//! Conversion between floating-point types, rounding to nearest even as the frameworks do.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype::{self, *};

use crate::checkpoint::Checkpoint;

/// What becomes of floating-point tensors as they are read.
#[derive(Debug, Clone, Copy, Default)]
pub struct Conversion {
    pub to: Option<Dtype>,
}

/// Whether the readers can convert one type to the other. Packed types, with under a byte to an element, can't be.
pub fn converts(from: Dtype, to: Dtype) -> bool {
    let wide = |dtype| matches!(dtype, F64 | F32 | F16 | BF16);
    wide(to) && (wide(from) || matches!(from, F8_E4M3 | F8_E5M2 | F8_E4M3FNUZ | F8_E5M2FNUZ | F8_E8M0))
}

impl Conversion {
    pub fn result(self, dtype: Dtype) -> Dtype {
        self.to.filter(|&to| converts(dtype, to)).unwrap_or(dtype)
    }

    pub(crate) fn changes(self, checkpoint: &Checkpoint) -> bool {
        checkpoint.tensors().any(|tensor| tensor.bytes > 0 && self.result(tensor.dtype) != tensor.dtype)
    }

    /// Both slices are aligned for their types and hold the same number of elements.
    pub(crate) fn apply(self, from: Dtype, source: &[u8], target: &mut [u8]) {
        const RUN: usize = 1024;
        let to = self.result(from);
        if from == F32 {
            return narrow(cast_slice(source), to, target);
        }
        let table: [f32; 256] =
            std::array::from_fn(|byte| if from.bitsize() == 8 { fp8(from, byte as u8) } else { 0.0 });
        let mut floats = [0f32; RUN];
        for (source, target) in source.chunks(RUN * from.bitsize() / 8).zip(target.chunks_mut(RUN * to.bitsize() / 8)) {
            let floats = &mut floats[..source.len() * 8 / from.bitsize()];
            match from {
                F64 if to == F32 => each(cast_slice(source), floats, |value: f64| value as f32),
                F64 => each(cast_slice(source), floats, round_to_odd),
                F16 => cast_slice::<_, f16>(source).convert_to_f32_slice(floats),
                BF16 => {
                    each(cast_slice(source), floats, |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16))
                }
                _ => each(source, floats, |byte| table[usize::from(byte)]),
            }
            narrow(floats, to, target);
        }
    }
}

#[inline(always)]
fn each<A: Copy, B>(source: &[A], target: &mut [B], convert: impl Fn(A) -> B) {
    target.iter_mut().zip(source).for_each(|(target, &source)| *target = convert(source));
}

fn narrow(source: &[f32], to: Dtype, target: &mut [u8]) {
    match to {
        BF16 => {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                // SAFETY: the processor has AVX2.
                return unsafe { to_bf16_avx2(source, cast_slice_mut(target)) };
            }
            to_bf16(source, cast_slice_mut(target));
        }
        F16 => cast_slice_mut::<_, f16>(target).convert_from_f32_slice(source),
        F64 => each(source, cast_slice_mut(target), f64::from),
        _ => target.copy_from_slice(cast_slice(source)),
    }
}

/// `half` converts with branches, one value at a time. This has none, so the compiler can vectorize it.
#[inline(always)]
fn to_bf16(source: &[f32], target: &mut [u16]) {
    each(source, target, |value| {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        ((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
    });
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn to_bf16_avx2(source: &[f32], target: &mut [u16]) {
    to_bf16(source, target);
}

/// Rounds to odd: the last bit records an inexact result, so that a second rounding gives what a single one would.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs())) | 1)
}

fn fp8(dtype: Dtype, byte: u8) -> f32 {
    let (mantissa_bits, bias) = match (dtype, byte) {
        (F8_E5M2, _) => return f16::from_bits(u16::from(byte) << 8).to_f32(),
        (F8_E8M0, 0xff) | (F8_E4M3, 0x7f | 0xff) | (F8_E4M3FNUZ | F8_E5M2FNUZ, 0x80) => return f32::NAN,
        (F8_E8M0, _) => return f32::from_bits((u32::from(byte) << 23).max(1 << 22)),
        (F8_E4M3, _) => (3, 7),
        (F8_E4M3FNUZ, _) => (3, 8),
        _ => (2, 16),
    };
    let (exponent, mantissa) = (u32::from(byte & 0x7f) >> mantissa_bits, u32::from(byte) & ((1 << mantissa_bits) - 1));
    let significand = mantissa | u32::from(exponent > 0) << mantissa_bits;
    let magnitude = significand as f32 * f32::from_bits((exponent.max(1) + 127 - bias - mantissa_bits) << 23);
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_agrees_with_half_on_every_side_of_every_tie() {
        let tails = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
        let source: Vec<_> = (0..=0xffff).flat_map(|top| tails.map(|tail| f32::from_bits(top << 16 | tail))).collect();
        let expected: Vec<_> = source.iter().map(|&value| bf16::from_f32(value).to_bits()).collect();
        let (mut plain, mut best) = (vec![0; source.len()], vec![0u16; source.len()]);
        to_bf16(&source, &mut plain);
        narrow(&source, BF16, cast_slice_mut(&mut best));
        assert!(plain == expected && best == expected);
    }
}
