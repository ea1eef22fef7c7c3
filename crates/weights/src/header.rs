//! The JSON header of one file, parsed into a compact table and checked.
//!
//! The `safetensors` crate's own `Metadata` builds a tree of the whole header first, lets a repeated name win silently
//! and names no tensor in most errors, so only its `Dtype` is used.

use std::fmt;
use std::io::Read;
use std::ops::Range;

use safetensors::Dtype;
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::error::quoted;

/// The format's own limit. It is also what lets the table use 32-bit positions.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;
/// As many as NumPy allows.
const MAX_DIMENSIONS: usize = 64;

/// The dtype that a header spells `name`.
pub fn dtype_named(name: &str) -> Option<Dtype> {
    Dtype::deserialize(de::value::StrDeserializer::<de::value::Error>::new(name)).ok()
}

#[derive(Debug)]
pub(crate) struct Entry {
    name: Range<u32>,
    shape: Range<u32>,
    pub dtype: Dtype,
    /// Counted from the end of the header.
    pub data: Range<u64>,
}

/// Entries in the order of their data. Names and shapes share two allocations, since a file may hold a million.
#[derive(Debug, Default)]
pub(crate) struct Header {
    names: String,
    shapes: Vec<u64>,
    pub entries: Vec<Entry>,
}

impl Header {
    pub fn parse(json: impl Read) -> Result<Self, String> {
        let mut parser = serde_json::Deserializer::from_reader(json);
        let parsed = parser.deserialize_map(Self::default()).and_then(|header| parser.end().map(|()| header));
        let mut header = parsed.map_err(|error| format!("its header is not valid: {error}"))?;
        header.entries.sort_unstable_by_key(|entry| (entry.data.start, entry.data.end, entry.name.start));
        header.check_layout()?;
        Ok(header)
    }

    pub fn name(&self, entry: &Entry) -> &str {
        &self.names[entry.name.start as usize..entry.name.end as usize]
    }

    pub fn shape(&self, entry: &Entry) -> &[u64] {
        &self.shapes[entry.shape.start as usize..entry.shape.end as usize]
    }

    pub fn data_bytes(&self) -> u64 {
        self.entries.last().map_or(0, |entry| entry.data.end)
    }

    pub fn table_bytes(&self) -> u64 {
        (self.names.len() + size_of_val(&self.shapes[..]) + size_of_val(&self.entries[..])) as u64
    }

    fn check_layout(&self) -> Result<(), String> {
        let mut before: Option<&Entry> = None;
        for entry in &self.entries {
            let refuse = |cause: String| Err(format!("tensor {} {cause}", quoted(self.name(entry))));
            let (shape, dtype, Range { start, end }) = (self.shape(entry), entry.dtype, &entry.data);
            let covered = before.map_or(0, |before| before.data.end);
            let Some(bits) = bits(shape, dtype) else {
                return refuse(format!("has the shape {shape:?}, whose size overflows"));
            };
            if end < start {
                return refuse(format!("has offsets that run backwards, from {start} to {end}"));
            } else if let Some(before) = before.filter(|_| *start < covered) {
                let other = quoted(self.name(before));
                return refuse(format!("overlaps {other}: it starts at offset {start}, before {covered}"));
            } else if *start > covered {
                return refuse(format!("leaves a gap: it starts at offset {start}, not {covered}"));
            } else if bits % 8 != 0 {
                return refuse(format!("is {dtype} {shape:?}, which is not a whole number of bytes"));
            } else if bits / 8 != end - start {
                let (needed, given) = (bits / 8, end - start);
                return refuse(format!(
                    "is {dtype} {shape:?}, which takes {needed} bytes, but its offsets span {given}"
                ));
            }
            before = Some(entry);
        }
        Ok(())
    }
}

/// A tensor's size in bits. Frameworks compute strides even for an empty tensor, so those must not overflow either.
fn bits(shape: &[u64], dtype: Dtype) -> Option<u64> {
    let bits = shape.iter().try_fold(dtype.bitsize() as u64, |bits, &length| bits.checked_mul(length.max(1)))?;
    Some(if shape.contains(&0) { 0 } else { bits })
}

#[derive(Deserialize)]
#[serde(expecting = "an object with dtype, shape and data_offsets")]
struct Described {
    dtype: Dtype,
    shape: Shape,
    data_offsets: (u64, u64),
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let Described { dtype, shape, data_offsets: (start, end) } =
                map.next_value().map_err(|error| de::Error::custom(format!("tensor {}: {error}", quoted(&name))))?;
            let (name_at, shape_at) = (self.names.len() as u32, self.shapes.len() as u32);
            self.names.push_str(&name);
            self.shapes.extend(shape.0);
            let (name, shape) = (name_at..self.names.len() as u32, shape_at..self.shapes.len() as u32);
            self.entries.push(Entry { name, shape, dtype, data: start..end });
        }
        Ok(self)
    }
}

struct Shape(Vec<u64>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of lengths")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(length) = list.next_element()? {
            if self.0.len() == MAX_DIMENSIONS {
                return Err(de::Error::custom(format!("it has more than {MAX_DIMENSIONS} dimensions")));
            }
            self.0.push(length);
        }
        Ok(self)
    }
}
