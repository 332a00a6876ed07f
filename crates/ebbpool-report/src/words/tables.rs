//! The call sites that hold the most, and those that changed.

use std::cmp::{Ordering, Reverse};

use ebbpool::internal::Bytes;

use super::Part;
use super::text::some;
use crate::comparison::Change;
use crate::names::printable;
use crate::ranking::SiteSum;
use crate::verdict::Verdict;

/// A site with less than this part of the live bytes is left to the JSON and the page.
const SHOWN_DIVISOR: u64 = 100;
const SHOWN_CHANGES: usize = 10;

pub fn at_peak(verdict: &Verdict) -> Part {
    let (sums, by) = match &verdict.context.top_sizes {
        sizes if sizes.is_empty() => (&verdict.top_sites, "call site"),
        sizes => (sizes, "size"),
    };
    let when = if verdict.is_still() { "" } else { " at the peak" };
    table(format!("Live{when}, by {by}"), sums, verdict.peak_live_bytes)
}

/// Empty if that is much the same as at the peak, or if the input names no sites.
pub fn at_failure(verdict: &Verdict) -> Part {
    let (live, peak) = (verdict.failures.last().map_or(0, |last| last.live_bytes), verdict.peak_live_bytes);
    let differs = peak - live > peak / SHOWN_DIVISOR && verdict.context.top_sizes.is_empty();
    let which = if verdict.failures.len() > 1 { "last " } else { "" };
    table(
        format!("Live at the {which}failure, by call site"),
        if differs { &verdict.context.failure_sites } else { &[] },
        live,
    )
}

fn table(heading: String, sums: &[SiteSum], whole: u64) -> Part {
    let row = |bytes: u64, blocks, name: &str| {
        vec![Bytes(bytes).to_string(), format!("{:.0}%", 100.0 * bytes as f64 / whole as f64), blocks, name.into()]
    };
    let shown =
        || sums.iter().enumerate().take_while(|(rank, one)| *rank < 3 || one.sum.bytes >= whole / SHOWN_DIVISOR);
    let mut rows = Vec::from_iter(shown().map(|(_, one)| row(one.sum.bytes, some(one.sum.blocks, "block"), &one.site)));
    let rest = whole - shown().map(|(_, one)| one.sum.bytes).sum::<u64>();
    rows.extend((rest > 0 && !sums.is_empty()).then(|| row(rest, String::new(), "all others")));
    Part { name: "sums", heading: Some(heading), rows }
}

pub fn against(verdict: &Verdict) -> Part {
    let Some(other) = &verdict.against else { return Part { name: "changes", heading: None, rows: Vec::new() } };
    let row = |before: u64, now: u64, name: String| {
        let change = match now.cmp(&before) {
            Ordering::Greater => format!("+{}", Bytes(now - before)),
            Ordering::Less => format!("-{}", Bytes(before - now)),
            Ordering::Equal => "same".into(),
        };
        vec![change, Bytes(before).to_string(), "to".into(), Bytes(now).to_string(), name]
    };
    let mut largest = Vec::from_iter(other.sites.iter().enumerate());
    largest.sort_by_key(|(_, change)| Reverse(change.bytes.abs_diff(change.other_bytes)));
    largest.truncate(SHOWN_CHANGES);
    largest.sort_by_key(|&(rank, _)| rank);
    let rows = largest.into_iter().map(|(_, Change { site, bytes, other_bytes, new })| {
        row(*other_bytes, *bytes, if *new { format!("{site}, which is new") } else { site.clone() })
    });
    let by = if other.by_size { "size, as one of the two has no call sites" } else { "call site" };
    let device = if other.device == verdict.device { String::new() } else { format!("device {} of ", other.device) };
    let cut = if other.log_complete { "" } else { ", which did not end normally" };
    Part {
        name: "changes",
        heading: Some(format!("Live at the peak against {device}{}{cut}, by {by}", printable(&other.input))),
        rows: [row(other.peak_live_bytes, verdict.peak_live_bytes, "in all".into())].into_iter().chain(rows).collect(),
    }
}
