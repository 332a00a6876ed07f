//! Decompresses gzip and xz, and tells data that a crash has cut short from data that is damaged.
//!
//! Both can run a decoder off the end of its input. But damaged data still ends in its format's trailer.

use std::cell::Cell;
use std::io::{self, BufReader, ErrorKind, Read};
use std::rc::Rc;

use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;

use super::{Cut, Source};
use crate::limits;

/// `start` is how `input` starts. Data that is cut short ends with no error, and sets `cut`.
pub(super) fn unpack<'a>(start: &[u8], input: Source<'a>, cut: &Cut) -> Source<'a> {
    let seen = Rc::<Cell<Seen>>::default();
    let watch = |input| Watched { input, seen: seen.clone() };
    let (format, input): (_, Source) = match start {
        [0x1F, 0x8B, ..] => ("gzip", Box::new(MultiGzDecoder::new(watch(input)))),
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => {
            let memory_kib = limits::XZ_MEMORY_BYTES >> 10;
            ("xz", Box::new(XzReader::new_mem_limit(BufReader::new(watch(input)), true, memory_kib)))
        }
        _ => return input,
    };
    Box::new(Decoder { format, input, unpacked: 0, seen, cut: cut.clone() })
}

/// What has been read of the compressed data.
#[derive(Clone, Copy, Default)]
struct Seen {
    /// The last four bytes, little-endian.
    last: u32,
    ended: bool,
}

struct Watched<'a> {
    input: Source<'a>,
    seen: Rc<Cell<Seen>>,
}

impl Read for Watched<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let bytes = buffer[count.saturating_sub(4)..count].iter();
        let last = bytes.fold(self.seen.get().last, |last, &byte| last >> 8 | u32::from(byte) << 24);
        self.seen.set(Seen { last, ended: count == 0 && !buffer.is_empty() });
        Ok(count)
    }
}

struct Decoder<'a> {
    format: &'static str,
    input: Source<'a>,
    unpacked: u64,
    seen: Rc<Cell<Seen>>,
    cut: Cut,
}

impl Decoder<'_> {
    /// In doubt it says no, and the input is refused.
    fn was_cut_short(&self) -> bool {
        let Seen { last, ended } = self.seen.get();
        let has_trailer = match self.format {
            // An xz stream ends in its mark, or in NULs that pad it.
            "xz" => last == 0 || last.to_le_bytes().ends_with(b"YZ"),
            // A gzip member ends in its unpacked length: about that of the whole, or less if there are several.
            _ => {
                const NEAR: u32 = 1 << 20;
                let about_the_whole = (self.unpacked as u32).wrapping_sub(last).wrapping_add(NEAR) < 2 * NEAR;
                about_the_whole || u64::from(last) < self.unpacked.min(64 << 20)
            }
        };
        ended && !has_trailer && self.unpacked > 0
    }
}

impl Read for Decoder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.cut.get() {
            return Ok(0);
        }
        let format = self.format;
        match self.input.read(buffer) {
            Ok(count) => {
                self.unpacked += count as u64;
                Ok(count)
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
            Err(_) if self.was_cut_short() => {
                self.cut.set(true);
                Ok(0)
            }
            Err(error) => {
                let message = match error.kind() {
                    ErrorKind::UnexpectedEof => {
                        format!("the {format} data is damaged or ends early; `{format} -dc` unpacks what it can")
                    }
                    _ => format!("the {format} data cannot be unpacked: {error}"),
                };
                Err(io::Error::new(error.kind(), message))
            }
        }
    }
}
