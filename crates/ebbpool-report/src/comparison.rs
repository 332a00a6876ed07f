//! Two traces' peaks, side by side: which call sites grew, and which are new.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ebbpool_trace::{Action, Trace};
use serde::Serialize;

use crate::census::{Census, Origin, peak_at};
use crate::matching::{self, Sizes};
use crate::{names, ranking};

const MOST_SITES: usize = 100;

/// A trace's peak against another's.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The other trace's name.
    pub input: String,
    /// The device that was read of it.
    pub device: u32,
    /// Its peak.
    pub peak_live_bytes: u64,
    /// False if it is known to stop before its program did.
    pub log_complete: bool,
    /// Whether sizes stand in for call sites, as one of the two has none.
    pub by_size: bool,
    /// The hundred that changed the most, from the most growth down.
    pub sites: Vec<Change>,
}

/// What a call site has live at each of the two peaks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// Its name.
    pub site: String,
    /// In this trace.
    pub bytes: u64,
    /// In the other.
    pub other_bytes: u64,
    /// Whether the other never allocates there.
    pub new: bool,
}

impl Comparison {
    pub(crate) fn new(trace: &Trace, name: &str, other: &Trace) -> Self {
        let by_size = [trace, other].iter().any(|one| one.details().site_of.is_empty());
        let (now, mut before) = (at_peak(trace, by_size), at_peak(other, by_size));
        let [sizes, other_sizes] = [trace, other].map(|one| largest_blocks(one, by_size));
        let earlier_names = matching::earlier_names(&other_sizes, &sizes);
        let mut sites = Vec::from_iter(sizes.keys().map(|site| {
            let other_bytes = earlier_names.get(&**site).map(|&name| before.remove(name).unwrap_or(0));
            let bytes = now.get(site).copied().unwrap_or(0);
            Change { site: site.clone(), bytes, other_bytes: other_bytes.unwrap_or(0), new: other_bytes.is_none() }
        }));
        sites.extend(before.into_iter().map(|(site, other_bytes)| Change { site, bytes: 0, other_bytes, new: false }));
        sites.retain(|change| change.bytes != change.other_bytes);
        sites.sort_by_key(|change| Reverse(change.bytes.abs_diff(change.other_bytes)));
        sites.truncate(MOST_SITES);
        sites.sort_by_key(|change| i128::from(change.other_bytes) - i128::from(change.bytes));
        let (device, figures) = (other.device(), other.figures());
        let (peak_live_bytes, log_complete) = (figures.peak_live_bytes, !figures.incomplete);
        Self { input: name.into(), device, peak_live_bytes, log_complete, by_size, sites }
    }
}

/// What each site has live at the peak.
fn at_peak(trace: &Trace, by_size: bool) -> BTreeMap<String, u64> {
    let mut census = Census::new(trace);
    (0..peak_at(trace)).for_each(|_| _ = census.step());
    let live = if by_size { ranking::by_size(&census) } else { ranking::by_site(&census, trace.details()) };
    live.into_iter().map(|one| (one.site, one.sum.bytes)).collect()
}

/// Of every site that allocates.
fn largest_blocks(trace: &Trace, by_size: bool) -> Sizes {
    let details = trace.details();
    let sizes = trace.ops().iter().filter(|op| op.action == Action::Allocate).map(|op| op.size);
    if by_size {
        return BTreeSet::from_iter(sizes).into_iter().map(|size| (ranking::size_name(size), size)).collect();
    }
    let by_stack = largest(details.site_of.iter().copied().zip(sizes)).into_iter();
    largest(by_stack.map(|(site, size)| (names::name(details, Origin::of(details, Some(site), false)), size)))
}

fn largest<K: Ord>(sizes: impl Iterator<Item = (K, u64)>) -> BTreeMap<K, u64> {
    let mut largest = BTreeMap::new();
    for (key, size) in sizes {
        let known = largest.entry(key).or_insert(size);
        *known = size.max(*known);
    }
    largest
}
