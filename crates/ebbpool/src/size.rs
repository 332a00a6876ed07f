//! Sizes as people write them.

use std::str::FromStr;

use crate::base::{Error, Result};
use crate::driver::Device;

/// An amount of memory: a number of bytes, or a share of the device.
///
/// `KiB`, `MiB`, `GiB`, `TiB` and `PiB` are powers of 1,024, and `kB`, `MB`, `GB`, `TB` and `PB` of 1,000,
/// in any letter case.
///
/// ```
/// use ebbpool::Size;
/// assert_eq!("1.5 GiB".parse::<Size>()?, Size::Bytes(3 << 29));
/// assert_eq!("80%".parse::<Size>()?, Size::Share(0.8));
/// # Ok::<(), ebbpool::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Size {
    /// This many bytes.
    Bytes(u64),
    /// This share of the device's memory, from 0 to 1.
    Share(f64),
}

impl Size {
    /// The bytes that this size means on `device`.
    pub fn bytes_on(self, device: &Device) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => (device.total_bytes() as f64 * share) as u64,
        }
    }

    pub(crate) fn validate(self) -> Result<Self> {
        match self {
            Self::Share(share) if !(0.0..=1.0).contains(&share) => Err(Error::InvalidArgument(format!(
                "a share of the device must be from 0% to 100%, not {}%",
                share * 100.0
            ))),
            _ => Ok(self),
        }
    }
}

impl From<u64> for Size {
    fn from(bytes: u64) -> Self {
        Self::Bytes(bytes)
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| {
            Error::InvalidArgument(format!("{text:?} is not a size: {why}; write it like 512MiB, 1.5GB or 80%"))
        };
        let trimmed = text.trim();
        let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
        let (number, unit) = (&trimmed[..digits], trimmed[digits..].trim_start().to_ascii_lowercase());
        let value: f64 = number.parse().map_err(|_| refuse("it does not start with a plain number"))?;
        if unit == "%" {
            return Self::Share(value / 100.0).validate();
        }
        let scale = unit_bytes(&unit).ok_or_else(|| match unit.as_str() {
            "k" | "m" | "g" | "t" | "p" => refuse("the unit could be a power of 1,000 or of 1,024"),
            _ if unit.starts_with(',') => refuse("a comma could mark thousands or a fraction"),
            _ => refuse("the unit is unknown"),
        })?;
        // In integers, so that 4.1GB is not a byte short.
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let fraction = fraction.trim_end_matches('0');
        if scale == 1 && !fraction.is_empty() {
            return Err(refuse("a fraction needs a unit"));
        }
        let fraction = &fraction[..fraction.len().min(18)];
        format!("0{whole}{fraction}")
            .parse::<u128>()
            .ok()
            .and_then(|scaled| scaled.checked_mul(scale.into()))
            .and_then(|scaled| u64::try_from(scaled / 10u128.pow(fraction.len() as u32)).ok())
            .map(Self::Bytes)
            .ok_or_else(|| refuse("it is more than 2^64 bytes"))
    }
}

fn unit_bytes(unit: &str) -> Option<u64> {
    if matches!(unit, "" | "b") {
        return Some(1);
    }
    let power = "kmgtp".find(unit.get(..1)?)? as u32 + 1;
    match &unit[1..] {
        "b" => Some(1000u64.pow(power)),
        "ib" => Some(1024u64.pow(power)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Bytes;

    #[test]
    fn every_spelling_gives_the_exact_bytes() {
        for (text, bytes) in [
            ("0", 0),
            ("4096", 4096),
            ("12 B", 12),
            ("8GiB", 8 << 30),
            (" 8 gib ", 8 << 30),
            ("4.1GB", 4_100_000_000),
            (".5KiB", 512),
            ("2kB", 2000),
            ("1TIB", 1 << 40),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(text.parse::<Size>().unwrap(), Size::Bytes(bytes), "{text}");
        }
        assert_eq!("12.5 %".parse::<Size>().unwrap(), Size::Share(0.125));
    }

    #[test]
    fn a_bad_size_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "plain number"),
            ("-1GiB", "plain number"),
            ("1.2.3MB", "plain number"),
            ("8G", "1,024"),
            ("1,5GiB", "comma"),
            ("0.8", "needs a unit"),
            ("3 €", "unknown"),
            ("1e9", "unknown"),
            ("101%", "100%"),
            ("99999999TiB", "2^64"),
        ] {
            let message = text.parse::<Size>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn bytes_show_in_the_largest_whole_unit() {
        let shown = [0, 1023, 1024, 3 << 29, u64::MAX].map(|n| Bytes(n).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "16.00 EiB"]);
    }
}
