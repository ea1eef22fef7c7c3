//! Formats the numbers in causes' messages.

use crate::common::size::{format_count, format_size};

pub fn size(bytes: f64) -> String {
    format_size(bytes as u64)
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.clamp(0.0, 1.0))
}

/// `1 file`, `2 processes`.
pub fn count(count: u64, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", format_count(count))
}
