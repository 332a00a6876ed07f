//! Which column holds what, and the event that a row describes.
//!
//! Columns are found by name, so one reader serves every version of the log. Times are not read:
//! they wrap at midnight, and the order of the rows is the order of the events.

use super::number;
use crate::Error;
use crate::error::quote;
use crate::table::Row;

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
    pub device: u32,
}

pub(super) struct Columns {
    action: usize,
    pointer: usize,
    size: usize,
    stream: Option<usize>,
    thread: Option<usize>,
    device: Option<usize>,
    /// The number of fields in a row, up to the last that has a name.
    width: usize,
    /// The last column is a source location, whose commas RMM did not quote.
    open_ended: bool,
}

/// Why a row is not a header.
pub(super) enum NotHeader {
    Unrelated,
    LifetimeTable,
    /// It was surely meant as one.
    Flawed(String),
}

impl Columns {
    pub fn from_header(row: &Row) -> Result<Self, NotHeader> {
        let names: Vec<String> = row.fields().map(plain_name).collect();
        let find = |aliases: &[&str]| {
            let mut matches = (0..names.len()).filter(|&index| aliases.contains(&&*names[index]));
            match (matches.next(), matches.next()) {
                (Some(_), Some(second)) => Err(NotHeader::Flawed(format!(
                    "the header has {} twice; remove one of those columns",
                    quote(row.field(second))
                ))),
                (first, _) => Ok(first),
            }
        };
        let action = find(&["action", "eventtype"])?;
        let pointer = find(&["pointer", "address"])?;
        let size = find(&["size", "sizebytes"])?;
        let lacks = |name| Err(NotHeader::Flawed(format!("the header has no {name} column")));
        let (action, pointer, size) = match (action, pointer, size) {
            (Some(action), Some(pointer), Some(size)) => (action, pointer, size),
            (None, Some(_), Some(_)) => return lacks("Action"),
            (Some(_), None, Some(_)) => return lacks("Pointer"),
            (Some(_), Some(_), None) => return lacks("Size"),
            _ if find(&["lower"])?.and(find(&["upper"])?).is_some() => {
                return Err(NotHeader::LifetimeTable);
            }
            _ => return Err(NotHeader::Unrelated),
        };
        let last = (0..row.len()).rfind(|&index| !row.field(index).is_empty()).unwrap_or(0);
        Ok(Self {
            action,
            pointer,
            size,
            stream: find(&["stream", "streamid"])?,
            thread: find(&["thread", "threadid"])?,
            device: find(&["device", "deviceid"])?,
            width: last + 1,
            open_ended: names[last] == "location",
        })
    }

    #[inline]
    pub fn event(&self, row: &Row) -> Result<Event, String> {
        if row.len() != self.width {
            self.check_width(row)?;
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
        let device = u32::try_from(device).map_err(|_| format!("Device {device} is too large"))?;
        Ok(Event { verb, pointer, size, stream, device })
    }

    /// Whether a row that gave no event looks like the start of one that would have.
    pub fn is_cut_off(&self, row: &Row) -> bool {
        if row.len() < self.width {
            return true;
        }
        // A spreadsheet fills up a short row with empty fields.
        let padded = row.field(self.size).is_empty() || self.stream.is_some_and(|index| row.field(index).is_empty());
        padded || (!row.terminated && matches!(row.field(self.width - 1), b"0x" | b"0X"))
    }

    /// A field too many or too few would shift the others into the wrong columns.
    fn check_width(&self, row: &Row) -> Result<(), String> {
        let (found, width) = (row.len(), self.width);
        if found > width && (self.open_ended || row.fields().skip(width).all(<[u8]>::is_empty)) {
            return Ok(());
        }
        Err(format!("the header has {width} columns, but this row has {found}"))
    }
}

/// A name without case, spaces or punctuation, so that `Size (bytes)` is `sizebytes`.
fn plain_name(field: &[u8]) -> String {
    let kept = field.iter().filter(|byte| byte.is_ascii_alphanumeric());
    kept.map(|byte| char::from(byte.to_ascii_lowercase())).collect()
}

#[inline]
fn verb(field: &[u8]) -> Result<Verb, String> {
    const VERBS: [(&str, Verb); 6] = [
        ("allocate", Verb::Allocate),
        ("free", Verb::Free),
        ("alloc", Verb::Allocate),
        ("deallocate", Verb::Free),
        ("realloc", Verb::Reallocate),
        ("allocate failure", Verb::Fail),
    ];
    match VERBS.iter().find(|(name, _)| field.eq_ignore_ascii_case(name.as_bytes())) {
        Some(&(_, verb)) => Ok(verb),
        None => Err(format!("Action {} is not allocate, free or allocate failure", quote(field))),
    }
}

/// Looks for the header, and remembers the nearest miss to explain a failure.
#[derive(Default)]
pub(super) struct HeaderSearch {
    pub found: Option<Columns>,
    miss: Option<Error>,
    /// An event came first, so a header further down would leave rows out.
    events_above: bool,
}

impl HeaderSearch {
    pub fn consider(&mut self, row: &Row) -> bool {
        let line = row.line;
        let miss = match Columns::from_header(row) {
            Ok(_) if self.events_above => return false,
            Ok(columns) => {
                self.found = Some(columns);
                return true;
            }
            Err(NotHeader::Flawed(cause)) => Error::Line { line, cause },
            Err(NotHeader::LifetimeTable) => Error::NotALog("it is a table of buffer lifetimes".into()),
            Err(NotHeader::Unrelated) if looks_like_an_event(row) => {
                self.events_above = true;
                let cause = format!("no header comes before this row; put back the log's own, such as {USUAL_HEADER}");
                Error::Line { line, cause }
            }
            Err(NotHeader::Unrelated) => return false,
        };
        self.miss.get_or_insert(miss);
        false
    }

    pub fn into_error(self) -> Error {
        self.miss.unwrap_or_else(|| Error::NotALog(format!("there is no header such as {USUAL_HEADER} near its start")))
    }
}

const USUAL_HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";

fn looks_like_an_event(row: &Row) -> bool {
    row.fields().any(|field| verb(field).is_ok()) && row.fields().any(|field| field.starts_with(b"0x"))
}
