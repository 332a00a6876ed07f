//! Tables of buffer lifetimes, `id,lower,upper,size`, as memory planners publish them.
//!
//! A buffer is live from step `lower` up to, but not including, step `upper`. At one step the frees come first, and
//! then the allocations in the order of their rows.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::builder::{Builder, Live};
use crate::devices::Devices;
use crate::error::quote;
use crate::notes::Notes;
use crate::streams::Streams;
use crate::table::rows::{self, Ending, Rows};
use crate::table::{End, Header, Row, Table, number};
use crate::{Error, Format, ReadOptions, Trace, limits};

pub(crate) fn read(table: Table<'_>, columns: Columns, options: &ReadOptions) -> Result<Trace, Error> {
    let devices = Devices::new(options.device);
    let mut reader = Reader { columns, devices, kept: 0, totals: Totals::default(), has_details: options.details };
    let tail = rows::read(table, &mut reader)?;
    let (part, picked) = reader.devices.pick(|part| Ok(in_order(part.buffers.clone(), None)?.figures))?;
    let mut trace = picked.note_in(in_order(part.buffers, part.notes)?);
    trace.figures.never_live = part.never_live;
    tail.note_in(&mut trace.figures);
    Ok(trace)
}

pub(crate) fn looks_like_a_buffer(row: &Row) -> bool {
    row.len() >= 4 && row.fields().filter(|field| number::whole("", field).is_ok()).count() >= 3
}

pub(crate) struct Columns {
    id: Option<usize>,
    lower: usize,
    upper: usize,
    size: usize,
    gaps: Option<usize>,
    device: Option<usize>,
    width: usize,
}

impl Columns {
    /// `None` if the row is not meant as such a header.
    pub fn from_header(header: &Header) -> Option<Result<Self, String>> {
        let has = |name| header.first(&[name]).is_some();
        let meant = (has("lower") && has("upper")) || ((has("lower") || has("upper")) && has("size"));
        meant.then(|| {
            Ok(Self {
                id: header.first(&["id", "bufferid"]),
                lower: header.required("lower", &["lower"])?,
                upper: header.required("upper", &["upper"])?,
                size: header.required("size", &["size", "sizebytes"])?,
                gaps: header.only(&["gaps"])?,
                device: header.only(&["device", "deviceid"])?,
                width: header.width(),
            })
        })
    }
}

#[derive(Clone)]
struct Buffer {
    lower: u64,
    upper: u64,
    size: u64,
    line: u64,
    site: Option<u32>,
}

/// The sums of the rows so far, to know a spreadsheet's row of totals in any language.
#[derive(Default)]
struct Totals {
    rows: usize,
    upper: u64,
    size: u64,
}

impl Totals {
    fn add(&mut self, id: &[u8], buffer: &Buffer) -> Result<(), String> {
        let adds_up = self.rows >= 2 && (self.upper, self.size) == (buffer.upper, buffer.size);
        if id.eq_ignore_ascii_case(b"total") || (adds_up && !id.iter().any(u8::is_ascii_digit)) {
            return Err(format!("{} looks like a row of totals; remove it, or give it a number as its id", quote(id)));
        }
        self.rows += 1;
        self.upper = self.upper.wrapping_add(buffer.upper);
        self.size = self.size.wrapping_add(buffer.size);
        Ok(())
    }
}

struct Reader {
    columns: Columns,
    devices: Devices<Part>,
    /// The buffers of all devices.
    kept: usize,
    totals: Totals,
    has_details: bool,
}

/// One device's.
#[derive(Default)]
struct Part {
    buffers: Vec<Buffer>,
    never_live: u64,
    notes: Option<Notes<()>>,
}

impl Rows for Reader {
    /// A buffer and its device.
    type Record = (Buffer, u64);

    fn parse(&self, row: &Row) -> Result<Self::Record, String> {
        let columns = &self.columns;
        row.check_width(columns.width)?;
        let whole = |name, column| number::whole(name, row.field(column));
        let (lower, upper) = (whole("lower", columns.lower)?, whole("upper", columns.upper)?);
        let size = whole("size", columns.size)?;
        if upper < lower {
            return Err(format!("upper {upper} is below lower {lower}"));
        }
        if let Some(gaps) = columns.gaps.map(|column| row.field(column)).filter(|gaps| !gaps.is_empty()) {
            let gaps = quote(gaps);
            return Err(format!("gaps {gaps} cannot be replayed; give each live stretch a row, or remove that column"));
        }
        let device = columns.device.map_or(Ok(0), |column| whole("Device", column))?;
        Ok((Buffer { lower, upper, size, line: row.line, site: None }, device))
    }

    fn apply(&mut self, row: &Row, (mut buffer, device): Self::Record) -> Result<(), String> {
        let id = self.columns.id.map_or(&[][..], |column| row.field(column));
        self.totals.add(id, &buffer)?;
        let Some(part) = self.devices.part(device)? else { return Ok(()) };
        if buffer.size == 0 || buffer.lower == buffer.upper {
            part.never_live += u64::from(buffer.size > 0);
            return Ok(());
        }
        if self.kept == limits::OPS / 2 {
            return Err(format!("more than the limit of {} operations", limits::OPS));
        }
        if self.has_details {
            buffer.site = part.notes.get_or_insert_with(Notes::new).sites.label(id);
        }
        self.kept += 1;
        part.buffers.push(buffer);
        Ok(())
    }

    fn adopt_header(&mut self, row: &Row) -> bool {
        Columns::from_header(&Header::new(row)).and_then(Result::ok).map(|columns| self.columns = columns).is_some()
    }

    fn is_cut_off(&self, row: &Row) -> bool {
        let Columns { lower, upper, size, width, .. } = self.columns;
        let step = |column| number::whole("", row.field(column)).ok();
        let upper_is_short = || row.end != End::Line && upper + 1 == width && step(upper) < step(lower);
        row.lacks(width, [lower, upper, size]) || upper_is_short()
    }

    fn ending(&self, row: &Row, _: &Self::Record) -> Ending {
        let Columns { lower, upper, size, device, .. } = self.columns;
        let last = row.len() - 1;
        if [lower, upper, size].contains(&last) || device == Some(last) { Ending::Doubtful } else { Ending::Whole }
    }
}

fn in_order(mut buffers: Vec<Buffer>, mut notes: Option<Notes<()>>) -> Result<Trace, Error> {
    buffers.sort_unstable_by_key(|buffer| (buffer.lower, buffer.line));
    let (mut trace, mut streams) = (Builder::default(), Streams::default());
    let mut live = BinaryHeap::<Reverse<(u64, u64, Live)>>::new();
    let free_up_to = |step, live: &mut BinaryHeap<Reverse<(u64, u64, Live)>>, trace: &mut Builder| {
        while live.peek().is_some_and(|Reverse((upper, ..))| *upper <= step)
            && let Some(Reverse((.., block))) = live.pop()
        {
            trace.free(block, 0);
        }
    };
    for Buffer { lower, upper, size, line, site } in buffers {
        free_up_to(lower, &mut live, &mut trace);
        let block = streams.number((), |()| "0".into()).and_then(|stream| trace.try_allocate(size, stream));
        live.push(Reverse((upper, line, block.map_err(|cause| Error::Line { line, cause })?)));
        if let Some(notes) = &mut notes {
            notes.allocation(None, site);
        }
    }
    free_up_to(u64::MAX, &mut live, &mut trace);
    let details = notes.map(|notes| notes.finish(trace.op_count(), &streams)).unwrap_or_default();
    Ok(Trace { format: Format::Lifetimes, details, ..trace.finish() })
}
