//! Numbers and lists as words.

use ebbpool::internal::Bytes;

/// A number with its thousands marked.
pub fn count(number: impl ToString) -> String {
    let mut text = number.to_string();
    (1..text.len()).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    text
}

pub fn some(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// A limit, rounded up so that it is enough as it is printed.
pub fn limit(bytes: u64) -> Bytes {
    let unit = 1_u128 << (bytes.max(1).ilog2() / 10 * 10);
    let hundredths = (u128::from(bytes) * 100).div_ceil(unit);
    Bytes((hundredths * unit / 100).try_into().unwrap_or(u64::MAX))
}

/// `a, b and c`.
pub fn list(items: &[String]) -> String {
    match items.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => items.concat(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_limit_is_never_printed_smaller() {
        let printed = [2, 1024, 1026, 15_626].map(|mebibytes| super::limit(mebibytes << 20).to_string());
        assert_eq!(printed, ["2.00 MiB", "1.00 GiB", "1.01 GiB", "15.26 GiB"]);
    }

    #[test]
    fn thousands_are_marked() {
        assert_eq!([0, 999, 1000, 123_456, 1_234_567].map(super::count), ["0", "999", "1,000", "123,456", "1,234,567"]);
    }
}
