//! Which column holds what, and the event that a row describes.
//!
//! Columns are found by name, so one reader serves every version of the log. The order of the rows
//! is the order of the events, whatever their times say.

use super::clock::Clock;
use crate::error::quote;
use crate::notes::{Sites, shorten};
use crate::table::{End, Header, Row, number};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Allocate,
    Reallocate,
    Free,
    Fail,
}

/// A stream, as a log tells it from others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum StreamKey {
    LegacyDefault,
    PerThreadDefault { thread: u64 },
    Handle(u64),
}

pub(super) struct Event {
    pub verb: Verb,
    pub pointer: u64,
    pub size: u64,
    pub stream: StreamKey,
    pub device: u64,
}

pub(crate) struct Columns {
    action: usize,
    pointer: usize,
    pub(super) size: usize,
    pub(super) stream: Option<usize>,
    thread: Option<usize>,
    device: Option<usize>,
    time: Option<usize>,
    /// The twelve-column log's time, in seconds.
    start: Option<usize>,
    label: Option<usize>,
    location: Option<usize>,
    width: usize,
}

impl Columns {
    /// `None` if the row is not meant as such a header.
    pub fn from_header(header: &Header) -> Option<Result<Self, String>> {
        let needed @ [action, pointer, size] = [["action", "eventtype"], ["pointer", "address"], ["size", "sizebytes"]];
        let meant = needed.iter().filter_map(|aliases| header.first(aliases)).count() >= 2;
        meant.then(|| {
            Ok(Self {
                action: header.required("Action", &action)?,
                pointer: header.required("Pointer", &pointer)?,
                size: header.required("Size", &size)?,
                stream: header.only(&["stream", "streamid"])?,
                thread: header.only(&["thread", "threadid"])?,
                device: header.only(&["device", "deviceid"])?,
                time: header.first(&["time"]),
                start: header.first(&["start"]),
                label: header.first(&["label"]),
                location: header.first(&["location"]),
                width: header.width(),
            })
        })
    }

    #[inline]
    pub(super) fn event(&self, row: &Row) -> Result<Event, String> {
        if row.len() != self.width && !self.location_runs_on(row) {
            row.check_width(self.width)?;
        }
        let verb = verb(row.field(self.action))?;
        let optional =
            |name, column: Option<usize>| column.map_or(Ok(0), |index| number::handle(name, row.field(index)));
        let pointer = number::handle("Pointer", row.field(self.pointer))?;
        let size = number::whole("Size", row.field(self.size))?;
        let stream = match optional("Stream", self.stream)? {
            0 | 1 => StreamKey::LegacyDefault,
            2 => StreamKey::PerThreadDefault { thread: optional("Thread", self.thread)? },
            handle => StreamKey::Handle(handle),
        };
        let device = optional("Device", self.device)?;
        Ok(Event { verb, pointer, size, stream, device })
    }

    /// Whether a row that gave no event looks like the start of one that would have.
    pub(super) fn is_cut_off(&self, row: &Row) -> bool {
        let needed = [self.action, self.pointer, self.size].into_iter().chain(self.stream).chain(self.device);
        if row.lacks(self.width, needed) {
            return true;
        }
        let last = row.field(self.width - 1).to_ascii_lowercase();
        let starts = |word: &str| word.len() > last.len() && word.as_bytes().starts_with(&last);
        let word_is_short =
            starts("(nil)") || (self.action + 1 == self.width && VERBS.iter().any(|verb| starts(verb.0)));
        row.end != End::Line && (last == b"0x" || word_is_short)
    }

    pub(super) fn holds_a_number(&self, column: usize) -> bool {
        [Some(self.pointer), Some(self.size), self.stream, self.thread, self.device].contains(&Some(column))
    }

    /// It starts with the stream as the row spells it, up to any space.
    pub(super) fn stream_name(&self, row: &Row, key: &StreamKey) -> String {
        let text = |column: Option<usize>| column.map(|column| shorten(row.field(column)));
        match (text(self.stream), key, text(self.thread)) {
            (Some(stream), StreamKey::PerThreadDefault { .. }, Some(thread)) => format!("{stream} of thread {thread}"),
            (stream, ..) => stream.unwrap_or_else(|| "0".into()),
        }
    }

    #[inline]
    pub(super) fn time(&self, row: &Row, clock: &mut Clock) -> Option<f64> {
        match self.time {
            Some(column) => clock.read(row.field(column)),
            None => str::from_utf8(row.field(self.start?)).ok()?.parse().ok(),
        }
    }

    #[inline]
    pub(super) fn site(&self, row: &Row, sites: &mut Sites) -> Option<u32> {
        self.label.and_then(|column| sites.label(row.field(column))).or_else(|| {
            let column = self.location?;
            if !self.location_runs_on(row) {
                return sites.location(row.field(column));
            }
            let parts: Vec<_> = row.fields().skip(column).filter(|part| !part.is_empty()).collect();
            sites.location(&parts.join(&b", "[..]))
        })
    }

    /// Whether the fields past the last belong to a source location, whose commas RMM did not quote. A number in the
    /// location's place was pushed there by a comma further left.
    fn location_runs_on(&self, row: &Row) -> bool {
        let is_number = |field| str::from_utf8(field).is_ok_and(|text| text.parse::<f64>().is_ok());
        row.len() > self.width && self.location == Some(self.width - 1) && !is_number(row.field(self.width - 1))
    }
}

const VERBS: [(&str, Verb); 6] = [
    ("allocate", Verb::Allocate),
    ("free", Verb::Free),
    ("alloc", Verb::Allocate),
    ("deallocate", Verb::Free),
    ("realloc", Verb::Reallocate),
    ("allocate failure", Verb::Fail),
];

#[inline]
fn verb(field: &[u8]) -> Result<Verb, String> {
    match VERBS.iter().find(|(name, _)| field.eq_ignore_ascii_case(name.as_bytes())) {
        Some(&(_, verb)) => Ok(verb),
        None => Err(format!("Action {} is not allocate, free or allocate failure", quote(field))),
    }
}

pub(crate) fn looks_like_an_event(row: &Row) -> bool {
    row.fields().any(|field| verb(field).is_ok()) && row.fields().any(|field| field.starts_with(b"0x"))
}
