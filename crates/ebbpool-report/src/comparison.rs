//! Two traces' peaks, side by side: which call sites grew, and which are new.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ebbpool_trace::{Action, Trace};
use serde::Serialize;

use crate::census::{Census, Origin, peak_at};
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
        let moved = moved_lines(&before, &now).into_iter().filter_map(|(old, new)| Some((new, before.remove(&old)?)));
        let moved = Vec::from_iter(moved);
        before.extend(moved);
        let mut sites = Vec::from_iter(now.into_iter().map(|(site, bytes)| {
            let other_bytes = before.remove(&site);
            Change { site, bytes, other_bytes: other_bytes.unwrap_or(0), new: other_bytes.is_none() }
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

/// Every site that allocates, with what it has live at the peak.
fn at_peak(trace: &Trace, by_size: bool) -> BTreeMap<String, u64> {
    let (details, mut census) = (trace.details(), Census::new(trace));
    (0..peak_at(trace)).for_each(|_| _ = census.step());
    let (all, live): (Vec<_>, _) = if by_size {
        let sizes = trace.ops().iter().filter(|op| op.action == Action::Allocate).map(|op| op.size);
        (BTreeSet::from_iter(sizes).into_iter().map(ranking::size_name).collect(), ranking::by_size(&census))
    } else {
        let origins = BTreeSet::from_iter(details.site_of.iter().map(|&site| Origin::of(details, Some(site), false)));
        (origins.into_iter().map(|origin| names::name(details, origin)).collect(), ranking::by_site(&census, details))
    };
    all.into_iter().map(|name| (name, 0)).chain(live.into_iter().map(|one| (one.site, one.sum.bytes))).collect()
}

/// An edit moves the lines below it. So where a function has as many sites in both, they are matched in the order of their
/// lines. This gives those whose name has changed.
fn moved_lines(before: &BTreeMap<String, u64>, now: &BTreeMap<String, u64>) -> Vec<(String, String)> {
    let mut functions = BTreeMap::<&str, [Vec<(u32, &String)>; 2]>::new();
    for (side, sites) in [before, now].into_iter().enumerate() {
        for name in sites.keys() {
            if let Some((function, line)) = name.strip_suffix(')').and_then(|name| name.rsplit_once(':'))
                && let Ok(line) = line.parse()
            {
                functions.entry(function).or_default()[side].push((line, name));
            }
        }
    }
    let matched = functions.into_values().filter(|[old, new]| old.len() == new.len()).flat_map(|mut sides| {
        sides.iter_mut().for_each(|side| side.sort_unstable());
        let [old, new] = sides;
        old.into_iter().zip(new).map(|((_, old), (_, new))| (old.clone(), new.clone()))
    });
    matched.filter(|(old, new)| old != new).collect()
}
