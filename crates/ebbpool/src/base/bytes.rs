//! Showing sizes to people.

use std::fmt;

/// Shows a number of bytes for people, as `1.50 GiB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let decimals = if power == 0 { 0 } else { 2 };
        f.pad(&format!("{:.decimals$} {unit}", self.0 as f64 / (1u64 << (10 * power)) as f64))
    }
}
