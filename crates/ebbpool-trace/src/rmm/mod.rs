//! RMM's allocation logs: the CSV of its logging adaptor, and the twelve columns from before 2020.
//!
//! A row is used, counted as skipped, or refused with its line. None is dropped in silence, and
//! only the last may be incomplete.

mod columns;
mod heap;
mod number;

use std::collections::BTreeSet;

use self::columns::{Columns, Event, HeaderSearch};
use self::heap::Heap;
use crate::source::Source;
use crate::table::Table;
use crate::{Error, ReadOptions, Trace};

pub(crate) fn read(text: Source<'_>, options: &ReadOptions) -> Result<Trace, Error> {
    let mut search = HeaderSearch::default();
    let table = Table::open(text, |row| search.consider(row))?;
    let (Some(mut table), Some(mut columns)) = (table, search.found.take()) else {
        return Err(search.into_error());
    };
    let mut devices = Devices::new(options.device);
    let mut heap = Heap::default();
    // An incomplete row and its fault, which is forgiven if no other row follows.
    let mut incomplete: Option<(u64, String)> = None;

    while let Some(row) = table.next_row()? {
        let event = columns.event(&row);
        if event.is_err() && row.is_blank() {
            continue;
        }
        if let Some((line, cause)) = incomplete {
            return Err(Error::Line { line, cause });
        }
        let line = row.line;
        match event {
            Ok(event) if devices.wants(&event) => {
                heap.apply(&event).map_err(|cause| Error::Line { line, cause })?;
            }
            Ok(_) => {}
            Err(cause) => match Columns::from_header(&row) {
                Ok(header) => columns = header,
                Err(_) if columns.is_cut_off(&row) => incomplete = Some((line, cause)),
                Err(_) => return Err(Error::Line { line, cause }),
            },
        }
    }
    devices.finish()?;
    let mut trace = heap.finish();
    trace.figures.cut_off_line = incomplete.map(|(line, _)| line);
    Ok(trace)
}

/// Picks one device's rows. A log with no device column is of device 0.
struct Devices {
    asked: Option<u32>,
    found: BTreeSet<u32>,
    latest: Option<u32>,
}

impl Devices {
    fn new(asked: Option<u32>) -> Self {
        Self { asked, found: BTreeSet::new(), latest: None }
    }

    fn wants(&mut self, event: &Event) -> bool {
        if self.latest.replace(event.device) != Some(event.device) {
            self.found.insert(event.device);
        }
        // With a second device and none chosen, the rest is read only to list the devices.
        self.asked.map_or(self.found.len() == 1, |asked| asked == event.device)
    }

    fn finish(self) -> Result<(), Error> {
        let found: Vec<_> = self.found.into_iter().collect();
        match self.asked {
            None if found.len() > 1 => Err(Error::SeveralDevices { found }),
            Some(asked) if !found.is_empty() && !found.contains(&asked) => Err(Error::NoSuchDevice { asked, found }),
            _ => Ok(()),
        }
    }
}
