//! Delimited text as people save it: finds the header below any title lines, learns the separator
//! from it, and yields the rows. What the columns mean is the caller's business.
//!
//! The buffers have a fixed size, which is what enforces the limits on a line.

mod header;
pub(crate) mod number;
pub(crate) mod rows;

use std::io::{Cursor, ErrorKind, Read};

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};

pub(crate) use self::header::Header;
use crate::Error;
use crate::limits::{COLUMNS, FILLER_BYTES, LINE_BYTES};
use crate::source::{Cut, Source};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];

/// What ends a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Line,
    /// The end of the input, which may or may not have cut the row.
    Input,
    /// A crash, for certain: NULs follow, a quote is open, or the compressed data stops.
    Torn,
}

/// One row, with its quoting undone.
pub(crate) struct Row<'a> {
    text: &'a [u8],
    ends: &'a [usize],
    /// The number of the line on which it ends.
    pub line: u64,
    pub end: End,
    /// Its length in the input, with the empty lines before it.
    bytes: usize,
}

impl Row<'_> {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub fn field(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        trim(&self.text[start..self.ends[index]])
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.field(index))
    }

    pub fn is_blank(&self) -> bool {
        self.fields().all(<[u8]>::is_empty)
    }

    /// A field too many or too few would shift the others into the wrong columns.
    #[inline]
    pub fn check_width(&self, width: usize) -> Result<(), String> {
        let found = self.len();
        if found == width || (found > width && self.fields().skip(width).all(<[u8]>::is_empty)) {
            return Ok(());
        }
        Err(format!("the header has {width} columns, but this row has {found}"))
    }

    /// Whether it lacks fields, or one that is `needed` is empty: a spreadsheet fills up a short row with those.
    pub fn lacks(&self, width: usize, needed: impl IntoIterator<Item = usize>) -> bool {
        self.len() < width || needed.into_iter().any(|index| self.field(index).is_empty())
    }
}

/// Drops padding: spaces, NULs, no-break spaces, byte-order marks, and quotes that follow a space.
#[inline]
fn trim(mut field: &[u8]) -> &[u8] {
    while let [..=b' ' | b'"', rest @ ..] | [0xC2, 0xA0, rest @ ..] | [0xEF, 0xBB, 0xBF, rest @ ..] = field {
        field = rest;
    }
    while let [rest @ .., ..=b' ' | b'"'] | [rest @ .., 0xC2, 0xA0] = field {
        field = rest;
    }
    field
}

pub(crate) struct Table<'a> {
    input: Source<'a>,
    cut: Cut,
    buffer: Box<[u8]>,
    /// `buffer[next..filled]` has been read and not yet parsed.
    next: usize,
    filled: usize,
    /// Lines end in a lone carriage return. The parser counts only line feeds, so they are swapped.
    returns_only: bool,
    parser: Reader,
    text: Box<[u8]>,
    ends: Box<[usize]>,
}

impl<'a> Table<'a> {
    /// Skips to the first line that `is_header` accepts, which [`Self::next_row`] then yields
    /// first. Gives the whole input back if the first [`LINE_BYTES`] have no such line.
    pub fn open(
        mut input: Source<'a>,
        cut: Cut,
        mut is_header: impl FnMut(&Row) -> bool,
    ) -> Result<Result<Self, Source<'a>>, Error> {
        let mut start = Vec::new();
        input.by_ref().take(LINE_BYTES as u64).read_to_end(&mut start)?;
        let returns_only = !start.contains(&b'\n');
        if returns_only {
            swap_returns(&mut start);
        }
        let (mut text, mut ends) = (vec![0; LINE_BYTES + 1], vec![0; COLUMNS]);
        let mut parsers = SEPARATORS.map(|separator| ReaderBuilder::new().delimiter(separator).build());
        let mut offset = 0;
        let mut found = None;
        for (line, bytes) in (1..).zip(start.split_inclusive(|&byte| byte == b'\n')) {
            let accepted = parsers.iter_mut().position(|parser| {
                parser.reset();
                let (result, _, length, mut count) = parser.read_record(bytes, &mut text, &mut ends);
                if result == ReadRecordResult::InputEmpty {
                    // The line has no end, or an open quote: empty input closes it.
                    count += parser.read_record(&[], &mut text[length..], &mut ends[count..]).3;
                }
                is_header(&Row { text: &text, ends: &ends[..count], line, end: End::Line, bytes: bytes.len() })
            });
            if let Some(index) = accepted {
                found = Some((SEPARATORS[index], line));
                break;
            }
            offset += bytes.len();
        }
        let Some((separator, line)) = found else { return Ok(Err(Box::new(Cursor::new(start).chain(input)))) };
        let mut parser = ReaderBuilder::new().delimiter(separator).build();
        parser.set_line(line);
        let filled = start.len();
        start.resize(LINE_BYTES, 0);
        let (buffer, text, ends) = (start.into(), text.into(), ends.into());
        Ok(Ok(Self { input, cut, buffer, next: offset, filled, returns_only, parser, text, ends }))
    }

    /// The next row. Empty lines are passed over.
    #[inline]
    pub fn next_row(&mut self) -> Result<Option<Row<'_>>, Error> {
        let first_line = self.parser.line();
        let (mut consumed, mut length, mut count) = (0, 0, 0);
        let (mut ended_input, mut open_quote) = (false, false);
        loop {
            if self.next == self.filled {
                self.refill()?;
            }
            // The last row is offered a line end. Inside quotes that is only more text.
            let offered = self.filled == 0 && !std::mem::replace(&mut ended_input, true);
            let input = if offered { b"\n" } else { &self.buffer[self.next..self.filled] };
            let (result, read, written, ended) =
                self.parser.read_record(input, &mut self.text[length..], &mut self.ends[count..]);
            if offered {
                open_quote = written > 0;
            } else {
                self.next += read;
                consumed += read;
            }
            length += written;
            count += ended;
            let refuse = |cause| Err(Error::Line { line: first_line, cause });
            match result {
                _ if consumed > LINE_BYTES || result == ReadRecordResult::OutputFull => {
                    if !self.text[..length].ends_with(&[0]) || !self.skip_last_nuls()? {
                        return refuse(too_long());
                    }
                    (self.parser, self.ends[count.min(COLUMNS - 1)]) = (Reader::new(), length);
                    let (text, ends) = (&self.text[..length], &self.ends[..COLUMNS.min(count + 1)]);
                    return Ok(Some(Row { text, ends, line: first_line, end: End::Torn, bytes: consumed }));
                }
                ReadRecordResult::OutputEndsFull => {
                    return refuse(format!("more than the limit of {COLUMNS} columns"));
                }
                ReadRecordResult::InputEmpty | ReadRecordResult::OutputFull => {}
                ReadRecordResult::End => return Ok(None),
                ReadRecordResult::Record => {
                    let (text, ends) = (&self.text[..length], &self.ends[..count]);
                    let terminated = !ended_input;
                    // Otherwise every row after a stray quote would pass for one cut-off line.
                    if !terminated && text.trim_ascii_end().contains(&b'\n') {
                        return refuse("a quote is opened and never closed".into());
                    }
                    let line = self.parser.line() - u64::from(ended_input || input[..read].ends_with(b"\n"));
                    let end = match terminated {
                        true => End::Line,
                        false if open_quote || self.cut.get() || text.ends_with(&[0]) => End::Torn,
                        false => End::Input,
                    };
                    return Ok(Some(Row { text, ends, line, end, bytes: consumed }));
                }
            }
        }
    }

    /// Whether only NULs are left. A file system can leave many after a crash.
    #[cold]
    fn skip_last_nuls(&mut self) -> Result<bool, Error> {
        let mut skipped = 0;
        while skipped <= FILLER_BYTES && self.buffer[self.next..self.filled].iter().all(|&byte| byte == 0) {
            skipped += self.filled - self.next;
            self.refill()?;
            if self.filled == 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Leaves the buffer empty only at the end of the input.
    #[cold]
    fn refill(&mut self) -> Result<(), Error> {
        self.next = 0;
        self.filled = loop {
            match self.input.read(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        if self.returns_only {
            swap_returns(&mut self.buffer[..self.filled]);
        }
        Ok(())
    }
}

fn swap_returns(text: &mut [u8]) {
    for byte in text.iter_mut().filter(|byte| **byte == b'\r') {
        *byte = b'\n';
    }
}

fn too_long() -> String {
    format!("no row ends within the limit of {} KiB; is a quote left open?", LINE_BYTES >> 10)
}
