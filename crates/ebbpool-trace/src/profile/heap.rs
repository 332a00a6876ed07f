//! Turns one device's memory events into a trace.
//!
//! The profiler may start at any time. So the trace starts with the blocks that are freed with no allocation before them,
//! and with one more for whatever else PyTorch's total says was live.

use foldhash::{HashMap, HashSet};

use super::operators::Operators;
use crate::builder::{Builder, Live};
use crate::notes::Notes;
use crate::streams::Streams;
use crate::{Contradiction, Details, Failure, Format, Trace};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Allocate,
    Free,
    Fail,
}

pub(super) struct Memory {
    pub verb: Verb,
    pub time_us: f64,
    pub thread: u64,
    pub size: u64,
    /// 0 if the file has none.
    pub address: u64,
    /// PyTorch's own totals, after the event.
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
}

/// What matches a free with its allocation. The oldest traces have no addresses, and there a free is of the latest block
/// of its size.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Address(u64),
    Size(u64),
}

impl Memory {
    fn key(&self) -> Key {
        if self.address == 0 { Key::Size(self.size) } else { Key::Address(self.address) }
    }
}

/// `events` ascend in time. With `operators`, the trace has details.
pub(super) fn follow(events: &[Memory], operators: Option<Operators>) -> Result<Trace, String> {
    let (mut trace, mut streams, mut live) =
        (Builder::default(), Streams::default(), HashMap::<Key, Vec<Live>>::default());
    let (mut notes, mut sites, mut held_totals) = (operators.is_some().then(Notes::new), Vec::new(), Vec::new());
    if let (Some(notes), Some(mut operators)) = (&mut notes, operators) {
        let asked = events.iter().filter(|event| event.verb != Verb::Free);
        sites = operators.sites_at(&Vec::from_iter(asked.map(|event| (event.thread, event.time_us))));
        notes.sites = operators.sites;
    }
    let has_addresses = events.iter().any(|event| event.address != 0);
    let mut allocate = |trace: &mut Builder, notes: &mut Option<Notes<()>>, size, address, site| {
        notes.iter_mut().for_each(|notes| notes.allocation(has_addresses.then_some(address), site));
        trace.try_allocate(size, streams.number((), |()| "0".into())?)
    };

    for event in freed_only(events) {
        live.entry(event.key()).or_default().push(allocate(&mut trace, &mut notes, event.size, event.address, None)?);
    }
    if let rest @ 1.. = live_at_start(events).saturating_sub(trace.live_bytes()) {
        allocate(&mut trace, &mut notes, rest, 0, None)?;
    }
    let (earlier, mut sites) = (trace.op_count(), sites.into_iter());
    for event in events {
        let key = event.key();
        match event.verb {
            Verb::Allocate => {
                let blocks = live.entry(key).or_default();
                blocks.pop_if(|_| event.address != 0).into_iter().for_each(|block| trace.free_missing(block));
                blocks.push(allocate(&mut trace, &mut notes, event.size, event.address, sites.next().flatten())?);
            }
            Verb::Free => match live.get_mut(&key).and_then(Vec::pop) {
                Some(block) => trace.free(block, 0),
                None => {
                    trace.figures().unmatched_frees += 1;
                    continue;
                }
            },
            Verb::Fail => {
                trace.figures().recorded_failures += 1;
                let (at, size, site) = (trace.op_count(), event.size, sites.next().flatten());
                let failure = Failure { at, size, site, held_bytes: event.reserved, ..Failure::default() };
                notes.iter_mut().for_each(|notes| notes.failure(failure.clone(), ()));
                continue;
            }
        }
        if let Some(notes) = &mut notes {
            notes.time(trace.op_count(), || Some(event.time_us / 1e6));
            let changed = event.reserved.filter(|&bytes| held_totals.last().is_none_or(|&(_, last)| last != bytes));
            held_totals.extend(changed.map(|bytes| (trace.op_count(), bytes)));
        }
    }

    let (counted, stated) = (trace.figures().peak_live_bytes, events.iter().filter_map(|event| event.allocated).max());
    let stated = stated.map(|bytes| bytes.max(live_at_start(events))).filter(|&bytes| bytes != counted);
    let details = notes.map_or_else(Details::default, |notes| Details {
        earlier,
        held_totals,
        contradictions: Vec::from_iter(stated.map(|bytes| Contradiction::PeakLive { stated_bytes: bytes })),
        ..notes.finish(trace.op_count(), &streams)
    });
    Ok(Trace { format: Format::Profile, details, ..trace.finish() })
}

/// The frees of blocks from before the recording.
fn freed_only(events: &[Memory]) -> impl Iterator<Item = &Memory> {
    let (mut seen, mut counts) = (HashSet::default(), HashMap::<u64, u64>::default());
    events.iter().filter(move |event| match (event.verb, event.key()) {
        (Verb::Fail, _) => false,
        (verb, Key::Address(address)) => seen.insert(address) && verb == Verb::Free,
        (verb, Key::Size(size)) => {
            let count = counts.entry(size).or_default();
            let is_unmatched = verb == Verb::Free && *count == 0;
            *count = if verb == Verb::Free { count.saturating_sub(1) } else { *count + 1 };
            is_unmatched
        }
    })
}

/// By PyTorch's total, and 0 if the file has none.
fn live_at_start(events: &[Memory]) -> u64 {
    match events.first() {
        Some(&Memory { verb, size, allocated: Some(total), .. }) => match verb {
            Verb::Allocate => total.saturating_sub(size),
            Verb::Free => total.saturating_add(size),
            Verb::Fail => total,
        },
        _ => 0,
    }
}
