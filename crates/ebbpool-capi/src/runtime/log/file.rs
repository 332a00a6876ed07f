//! A log's file, which has every row the moment that it is written, however the process then ends.
//!
//! A regular file is extended with NULs and mapped, so a row costs a copy and no system call. Some NULs always follow
//! the last row, and go at a normal end. So a reader can tell a log that did not reach one.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use memmap2::{MmapOptions, MmapRaw};

/// Each extension is twice the last, so that a short log, or one that is often flushed, writes few NULs.
const MIN_EXTENSION: usize = 4 << 10;
const MAX_EXTENSION: usize = 1 << 20;

pub struct LogFile {
    file: File,
    /// The bytes of its rows.
    len: u64,
    mode: Mode,
}

enum Mode {
    /// The NULs after the rows, if there are any now, and how many of those have been overwritten.
    Mapped(Option<(MmapRaw, usize)>),
    /// A regular file that cannot be mapped, or is past its normal end.
    Positioned,
    /// A pipe, a terminal, or a descriptor that the program writes to as well.
    Streamed,
    /// Nothing more is written, so the log is a prefix of the true one.
    Broken(io::Error),
}

impl LogFile {
    /// `file` is regular, empty, and open for reading and writing.
    pub fn regular(file: File) -> Self {
        Self { file, len: 0, mode: Mode::Mapped(None) }
    }

    pub fn stream(file: File) -> Self {
        Self { file, len: 0, mode: Mode::Streamed }
    }

    pub fn append(&mut self, row: &[u8]) {
        match self.write(row) {
            Ok(()) => self.len += row.len() as u64,
            Err(error) => self.mode = Mode::Broken(error),
        }
    }

    /// The bytes of its rows, unless writing has ever failed.
    pub fn len(&self) -> Result<u64, &io::Error> {
        if let Mode::Broken(error) = &self.mode { Err(error) } else { Ok(self.len) }
    }

    /// Takes off the NULs, until the next row.
    pub fn flush(&mut self) {
        if let Mode::Mapped(window) = &mut self.mode
            && window.take().is_some()
            && let Err(error) = self.file.set_len(self.len)
        {
            self.mode = Mode::Broken(error);
        }
    }

    /// Takes them off for good. The destructors of a process that is exiting may still add rows.
    pub fn finish(&mut self) {
        self.flush();
        if matches!(self.mode, Mode::Mapped(_)) {
            self.mode = Mode::Positioned;
        }
    }

    fn write(&mut self, row: &[u8]) -> io::Result<()> {
        match &mut self.mode {
            Mode::Mapped(Some((map, used))) if row.len() < map.len() - *used => {
                for (index, &byte) in row.iter().enumerate() {
                    // SAFETY: it is inside the mapping. In order, so that a kill leaves the start of the row and no gap.
                    unsafe { map.as_mut_ptr().add(*used + index).write_volatile(byte) };
                }
                *used += row.len();
                Ok(())
            }
            Mode::Mapped(window) => {
                let len = window.as_ref().map_or(MIN_EXTENSION, |(map, _)| MAX_EXTENSION.min(2 * map.len()));
                // Written and not just sized, so that a full disk is an error here and no signal later.
                self.file.write_all_at(&vec![0; len], self.len)?;
                match MmapOptions::new().offset(self.len).len(len).populate().map_raw(&self.file) {
                    Ok(map) => *window = Some((map, 0)),
                    Err(_) => self.file.set_len(self.len).map(|()| self.mode = Mode::Positioned)?,
                }
                self.write(row)
            }
            Mode::Positioned => self.file.write_all_at(row, self.len),
            Mode::Streamed => self.file.write_all(row),
            Mode::Broken(_) => Ok(()),
        }
    }
}
