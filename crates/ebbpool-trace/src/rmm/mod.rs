//! RMM's allocation logs: the CSV of its logging adaptor, and the twelve columns from before 2020.

mod clock;
mod columns;
mod heap;

use self::clock::Clock;
pub(crate) use self::columns::{Columns, looks_like_an_event};
use self::columns::{Event, StreamKey, Verb};
use self::heap::{Heap, Outcome};
use crate::devices::Devices;
use crate::notes::Notes;
use crate::table::rows::{self, Ending, Rows};
use crate::table::{Header, Row, Table};
use crate::{Error, Failure, Format, ReadOptions, Trace};

pub(crate) fn read(table: Table<'_>, columns: Columns, options: &ReadOptions) -> Result<Trace, Error> {
    let mut reader = Reader { columns, devices: Devices::new(options.device), has_details: options.details };
    let tail = rows::read(table, &mut reader)?;
    let (Part { heap, notes, .. }, picked) = reader.devices.pick(|part| Ok(part.heap.trace.so_far().clone()))?;
    let Heap { mut trace, streams, .. } = heap;
    tail.note_in(trace.figures());
    let details = notes.map(|notes| notes.finish(trace.op_count(), &streams)).unwrap_or_default();
    Ok(picked.note_in(Trace { format: Format::Log, details, ..trace.finish() }))
}

struct Reader {
    columns: Columns,
    devices: Devices<Part>,
    has_details: bool,
}

/// One device's.
#[derive(Default)]
struct Part {
    heap: Heap,
    clock: Clock,
    notes: Option<Notes<StreamKey>>,
}

impl Rows for Reader {
    type Record = Event;

    #[inline]
    fn parse(&self, row: &Row) -> Result<Event, String> {
        self.columns.event(row)
    }

    #[inline]
    fn apply(&mut self, row: &Row, event: Event) -> Result<(), String> {
        let Some(Part { heap, clock, notes }) = self.devices.part(event.device)? else { return Ok(()) };
        let columns = &self.columns;
        let outcome = heap.apply(&event, |key| columns.stream_name(row, key))?;
        if !self.has_details {
            return Ok(());
        }
        let (notes, at) = (notes.get_or_insert_with(Notes::new), heap.trace.op_count());
        match outcome {
            Outcome::Allocated => {
                let site = columns.site(row, &mut notes.sites);
                notes.allocation(Some(event.pointer), site);
            }
            Outcome::Failed => {
                let (site, line) = (columns.site(row, &mut notes.sites), Some(row.line));
                notes.failure(Failure { at, size: event.size, site, line, ..Failure::default() }, event.stream);
            }
            Outcome::Other => {}
        }
        notes.time(at, || columns.time(row, clock));
        Ok(())
    }

    fn adopt_header(&mut self, row: &Row) -> bool {
        Columns::from_header(&Header::new(row)).and_then(Result::ok).map(|columns| self.columns = columns).is_some()
    }

    fn is_cut_off(&self, row: &Row) -> bool {
        self.columns.is_cut_off(row)
    }

    fn ending(&self, row: &Row, event: &Event) -> Ending {
        let last = row.len() - 1;
        if self.columns.stream != Some(last) {
            let unused = last == self.columns.size && event.verb == Verb::Free;
            return if self.columns.holds_a_number(last) && !unused { Ending::Doubtful } else { Ending::Whole };
        }
        // Streams are few and come up again and again, so the others tell whether this one is short.
        let Some(part) = self.devices.known(event.device) else { return Ending::Doubtful };
        let (text, streams) = (row.field(last), &part.heap.streams);
        let mut spellings = streams.names().iter().filter_map(|name| name.split(' ').next());
        let starts_another = spellings.any(|name| name.len() > text.len() && name.as_bytes().starts_with(text));
        match (streams.find(&event.stream), starts_another) {
            (Some(_), false) => Ending::Whole,
            (None, true) => Ending::Cut,
            _ => Ending::Doubtful,
        }
    }
}
