//! Feeds the rows below a header to a format's reader.
//!
//! A row is used, counted as skipped, or refused with its line. None is dropped in silence, and only the last may be
//! incomplete.

use super::{End, Row, Table};
use crate::limits::{FILLER_BYTES, OPS};
use crate::{Error, Figures};

/// What a last row with no line end is worth. An editor leaves such a row, and so does a crash.
pub(crate) enum Ending {
    /// More bytes could not have changed it.
    Whole,
    /// It reads well, but its last field may be short.
    Doubtful,
    Cut,
}

pub(crate) trait Rows {
    type Record;

    fn parse(&self, row: &Row) -> Result<Self::Record, String>;

    fn apply(&mut self, row: &Row, record: Self::Record) -> Result<(), String>;

    /// Takes the columns from a row that gave no record, if it is a header.
    fn adopt_header(&mut self, row: &Row) -> bool;

    /// Whether a row that gave no record looks like the start of one that would have.
    fn is_cut_off(&self, row: &Row) -> bool;

    fn ending(&self, row: &Row, record: &Self::Record) -> Ending;
}

/// How the text ended.
#[derive(Default)]
pub(crate) struct Tail {
    cut_off_line: Option<u64>,
    unended_line: Option<u64>,
    compression_cut: bool,
    torn: bool,
}

impl Tail {
    pub fn note_in(self, figures: &mut Figures) {
        figures.cut_off_line = self.cut_off_line;
        figures.unended_line = self.unended_line;
        figures.compression_cut = self.compression_cut;
        figures.incomplete = self.torn || self.cut_off_line.is_some();
    }
}

pub(crate) fn read(mut table: Table<'_>, reader: &mut impl Rows) -> Result<Tail, Error> {
    let mut tail = Tail::default();
    // An incomplete row and its fault, which is forgiven if no other row follows.
    let mut incomplete: Option<(u64, String)> = None;
    let (mut records, mut filler_bytes, mut last_line) = (0, 0, 0);

    while let Some(row) = table.next_row()? {
        let line = row.line;
        let refuse = |cause| Error::Line { line, cause };
        last_line = line;
        filler_bytes += row.bytes;
        if filler_bytes > FILLER_BYTES {
            return Err(refuse(format!("more than the limit of {} MiB of blank rows and headers", FILLER_BYTES >> 20)));
        }
        tail.torn |= row.end == End::Torn;
        if row.is_blank() {
            continue;
        }
        if let Some((line, cause)) = incomplete {
            return Err(Error::Line { line, cause });
        }
        match reader.parse(&row) {
            _ if row.end == End::Torn => tail.cut_off_line = Some(line),
            Ok(record) => {
                match if row.end == End::Line { Ending::Whole } else { reader.ending(&row, &record) } {
                    Ending::Whole => {}
                    Ending::Doubtful => tail.unended_line = Some(line),
                    Ending::Cut => {
                        tail.cut_off_line = Some(line);
                        continue;
                    }
                }
                (records, filler_bytes) = (records + 1, 0);
                if records > OPS {
                    return Err(refuse(format!("more than the limit of {OPS} rows")));
                }
                reader.apply(&row, record).map_err(refuse)?;
            }
            Err(_) if reader.adopt_header(&row) => {}
            Err(cause) if reader.is_cut_off(&row) => incomplete = Some((line, cause)),
            Err(cause) => return Err(refuse(cause)),
        }
    }
    tail.compression_cut = table.cut.get();
    let next_line = tail.compression_cut.then_some(last_line + 1);
    tail.cut_off_line = tail.cut_off_line.or(incomplete.map(|(line, _)| line)).or(next_line);
    Ok(tail)
}
