//! The value of `--limit`.

use std::str::FromStr;

use ebbpool::{Device, Size};

/// A limit as it was written, before the device and the input are known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Size(Size),
    TimesPeakLive(f64),
}

impl Limit {
    pub fn bytes(self, device: &Device, peak_live_bytes: u64) -> u64 {
        match self {
            Self::Size(size) => size.bytes_on(device),
            Self::TimesPeakLive(factor) => {
                let (bytes, page) = ((peak_live_bytes as f64 * factor).ceil() as u64, device.page_size());
                bytes.max(1).checked_next_multiple_of(page).unwrap_or(u64::MAX / page * page)
            }
        }
    }
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix(['x', 'X', '×']) {
            Some(factor) => amount(factor)
                .filter(|&factor| factor > 0.0)
                .map(Self::TimesPeakLive)
                .ok_or_else(|| "a multiple of peak live is a positive number, such as 1.03x".into()),
            None => text
                .parse()
                .map(Self::Size)
                .map_err(|error| format!("{error}, or as a multiple of peak live, like 1.03x")),
        }
    }
}

fn amount(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}
