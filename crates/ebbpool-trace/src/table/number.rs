//! The numbers in a log. A value is taken only if all its digits are there: a spreadsheet that
//! shows 139,818,365,353,984 as 1.4E+14 also saves it so, and then two pointers read as one.

use crate::error::quote;

/// A pointer, stream or id: hexadecimal after `0x`, decimal, or `(nil)`.
#[inline]
pub(crate) fn handle(column: &str, field: &[u8]) -> Result<u64, String> {
    match field {
        [b'0', b'x' | b'X', hex @ ..] => {
            digits::<16>(hex).ok_or_else(|| format!("{column} {} is not a 64-bit hexadecimal number", quote(field)))
        }
        _ if field.eq_ignore_ascii_case(b"(nil)") => Ok(0),
        [b'0'..=b'9', ..] => whole(column, field),
        _ => Err(format!("{column} {} is neither hexadecimal after 0x nor a whole number", quote(field))),
    }
}

/// A decimal number with no fraction.
#[inline]
pub(crate) fn whole(column: &str, field: &[u8]) -> Result<u64, String> {
    match digits::<10>(field) {
        Some(value) => Ok(value),
        None => reformatted(field).map_err(|fault| format!("{column} {} {fault}", quote(field))),
    }
}

/// `None` if there are no digits, anything else, or too many.
#[inline]
fn digits<const RADIX: u64>(text: &[u8]) -> Option<u64> {
    // Looked up, because a branch between digit and letter is mispredicted all along a pointer.
    const VALUES: [u8; 256] = {
        let mut values = [u8::MAX; 256];
        let mut byte = 0;
        while byte < values.len() {
            if let Some(value) = (byte as u8 as char).to_digit(16) {
                values[byte] = value as u8;
            }
            byte += 1;
        }
        values
    };
    if text.is_empty() {
        return None;
    }
    text.iter().try_fold(0_u64, |value, &byte| {
        let digit = u64::from(VALUES[usize::from(byte)]);
        if digit < RADIX { value.checked_mul(RADIX)?.checked_add(digit) } else { None }
    })
}

/// Reads what a data frame or spreadsheet makes of a whole number: `4000.0`, or `4.000e3`.
#[cold]
fn reformatted(field: &[u8]) -> Result<u64, &'static str> {
    const NOT_WHOLE: &str = "is not a whole number in plain digits";
    let text = str::from_utf8(field).map_err(|_| NOT_WHOLE)?;
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, Some(exponent.parse().map_err(|_| NOT_WHOLE)?)),
        None => (text, None),
    };
    let (integer, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    if integer.is_empty() || !integer.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        return Err(NOT_WHOLE);
    }
    if exponent.is_none() && fraction.len() == 3 {
        return Err("may or may not have a thousands separator; save it in plain digits");
    }
    let Some((shifted, rest)) = fraction.split_at_checked(exponent.unwrap_or(0)) else {
        return Err("may have lost digits to exponent notation, as in a spreadsheet; use the original log");
    };
    if rest.bytes().any(|byte| byte != b'0') {
        return Err(NOT_WHOLE);
    }
    format!("{integer}{shifted}").parse().map_err(|_| "does not fit in 64 bits")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_with_all_its_digits_is_read() {
        for text in ["4096", "0x1000", "0X1000", "4096.0", "4096,00", "4.096e3", "4.096000E+03"] {
            assert_eq!(handle("Size", text.as_bytes()), Ok(4096), "{text}");
        }
        assert_eq!(handle("Size", b"0xFFffffffffffffff"), Ok(u64::MAX));
        assert_eq!(whole("Size", b"18446744073709551615"), Ok(u64::MAX));
    }

    #[test]
    fn a_doubtful_number_is_refused_with_its_cause() {
        for (text, cause) in [
            ("1.4E+14", "lost digits"),
            ("1,4E+14", "lost digits"),
            ("4e3", "lost digits"),
            ("4.000", "thousands"),
            ("4,000", "thousands"),
            ("1,000,000", "plain digits"),
            ("4096.5", "whole number"),
            ("-1", "whole number"),
            ("4a", "whole number"),
            ("", "whole number"),
            ("18446744073709551616", "64 bits"),
            ("0x10000000000000000", "64-bit"),
            ("0x", "hexadecimal"),
        ] {
            let error = handle("Size", text.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
