//! From a log's times of day to the time that has passed.

const SECOND: u64 = 1_000_000_000;
const DAY: u64 = 24 * 3600 * SECOND;
/// Threads write their rows a little out of order.
const DISORDER: u64 = 60 * SECOND;
/// A longer step back, up to this, is a clock that was set, as when summer time ends. Past it, midnight came between.
const RESET: u64 = 2 * 3600 * SECOND;

#[derive(Default)]
pub(super) struct Clock {
    /// The latest time of day, in nanoseconds.
    latest: Option<u64>,
    passed: u64,
}

impl Clock {
    /// The seconds since the first time. `None` for one that RMM would not have written so.
    #[inline]
    pub fn read(&mut self, field: &[u8]) -> Option<f64> {
        let now = time_of_day(field)?;
        let forward = (now + DAY - *self.latest.get_or_insert(now)) % DAY;
        if DAY - forward > DISORDER {
            self.latest = Some(now);
        }
        if DAY - forward > RESET {
            self.passed = self.passed.checked_add(forward)?;
        }
        Some(self.passed as f64 / SECOND as f64)
    }
}

/// `HH:MM:SS.ffffff` or `HH:MM:SS:ffffff`. A spreadsheet drops the hours or the fraction.
#[inline]
fn time_of_day(field: &[u8]) -> Option<u64> {
    let ([h, hh, b':', m, mm, b':', s, ss, b'.' | b':' | b','], fraction) = field.split_first_chunk()? else {
        return None;
    };
    let number = |digits: &[u8]| {
        digits.iter().try_fold(0, |value, digit| digit.is_ascii_digit().then(|| value * 10 + u64::from(digit - b'0')))
    };
    let (hour, minute, second) = (number(&[*h, *hh])?, number(&[*m, *mm])?, number(&[*s, *ss])?);
    if hour > 23 || minute > 59 || second > 60 || !(1..=9).contains(&fraction.len()) {
        return None;
    }
    let nanoseconds = number(fraction)? * 10_u64.pow(9 - fraction.len() as u32);
    Some((((hour * 60 + minute) * 60 + second) * SECOND + nanoseconds) % DAY)
}
