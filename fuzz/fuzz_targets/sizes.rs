//! A size or a workload's name is refused, or means what it says.

#![no_main]

use ebbpool::Size;
use ebbpool_trace::Workload;

/// The same size, worked out in floating point.
fn roughly(text: &str) -> f64 {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = "kmgtp".chars().position(|prefix| unit.starts_with(prefix)).map_or(0, |index| index as i32 + 1);
    number.trim().parse::<f64>().unwrap() * if unit.contains('i') { 1024_f64 } else { 1000_f64 }.powi(power)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse() {
        Ok(Size::Bytes(bytes)) => assert!((bytes as f64 - roughly(text)).abs() <= 1.01 + bytes as f64 * 1e-12),
        Ok(Size::Share(share)) => assert!((0.0..=1.0).contains(&share) && text.trim().ends_with('%')),
        _ => {}
    }
    if let Ok(workload) = text.parse::<Workload>() {
        assert_eq!(workload.to_string().parse::<Workload>().unwrap(), workload);
    }
});
