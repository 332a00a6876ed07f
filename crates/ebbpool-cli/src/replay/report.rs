//! A replay's result, as JSON and as a table. The field names are keys that scripts rely on.

use std::fmt;

use ebbpool::internal::Bytes;
use ebbpool_report::Input;
use serde::Serialize;

use crate::measure::{Measurement, Plan};
use crate::output::count;
use crate::target::Label;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    target: Label,
    #[serde(flatten)]
    input: Input,
    limit_bytes: Option<u64>,
    verified: bool,
    #[serde(flatten)]
    pub measurement: Measurement,
}

impl Report {
    pub fn new(input: String, plan: &Plan, verified: bool, measurement: Measurement) -> Self {
        Self {
            target: plan.target.label(),
            input: Input::new(&input, plan.trace.figures()),
            limit_bytes: plan.settings.limit_bytes,
            verified,
            measurement,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: String| writeln!(f, "{name:<13}{value}");
        let (input, m) = (&self.input, &self.measurement);
        row("input", input.name.clone())?;
        row("backend", self.target.to_string())?;
        let (allocations, frees) = (some(input.allocations, "allocation"), some(input.frees, "free"));
        row("operations", format!("{allocations} and {frees} on {}", some(input.streams as u64, "stream")))?;
        let skipped = [
            (input.recorded_failures, "recorded failure"),
            (input.unmatched_frees, "unmatched free"),
            (input.cut_off_line.is_some().into(), "cut-off line"),
        ];
        let skipped: Vec<_> = skipped.into_iter().filter(|&(n, _)| n > 0).map(|(n, what)| some(n, what)).collect();
        if !skipped.is_empty() {
            row("skipped", skipped.join(", "))?;
        }
        if let Some(limit) = self.limit_bytes {
            row("limit", Bytes(limit).to_string())?;
        }

        row("peak live", Bytes(m.peak_live_bytes).to_string())?;
        let ratio = match m.peak_live_bytes {
            0 => String::new(),
            live => format!(", {:.3}x peak live", m.peak_held_bytes as f64 / live as f64),
        };
        row("peak held", format!("{}{ratio}", Bytes(m.peak_held_bytes)))?;
        let driver = m.driver_held_bytes.map(|bytes| format!(" ({} by the driver's count)", Bytes(bytes)));
        let (live, held) = (Bytes(m.end_live_bytes), Bytes(m.end_held_bytes));
        row("at the end", format!("{live} live, {held} held{}", driver.unwrap_or_default()))?;

        let calls = |number| some(number, "driver call");
        row("first pass", format!("{:.2} ms, {}", m.first_pass_ms, calls(m.driver_calls_first_pass)))?;
        if let (Some(time), Some(all), Some(fences)) = (m.warm_ns_per_op, m.driver_calls_warm, m.fence_calls_warm) {
            let fences = if all > 0 { format!(" ({} for fences)", count(fences)) } else { String::new() };
            row("warm", format!("{time:.1} ns an operation, {}{fences} in pass {}", calls(all), m.passes))?;
        }
        row("pages moved", if m.chunked { "none: the pool is on chunks".into() } else { count(m.pages_moved) })?;
        if m.released_bytes > 0 || m.then_ms.is_some() {
            let then = m.then_ms.map(|ms| format!(" (the last step took {ms:.1} ms)"));
            row("released", format!("{}{}", Bytes(m.released_bytes), then.unwrap_or_default()))?;
        }
        if self.verified {
            row("verify", "every mark intact (the times include the marking)".into())?;
        }
        if m.failed > 0 {
            row("FAILED", format!("{} out of memory in pass {}", some(m.failed, "allocation"), m.passes))?;
        }
        Ok(())
    }
}

/// A count and its noun.
fn some(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}
