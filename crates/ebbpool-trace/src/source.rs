//! From a file's bytes to its text: decompression and UTF-16, both recognised by content.
//!
//! Everything streams, so that memory does not grow with the file.

use std::io::{self, BufReader, Cursor, ErrorKind, Read};

use encoding_rs_io::DecodeReaderBytes;
use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;

use crate::{Error, limits};

pub(crate) type Source<'a> = Box<dyn Read + 'a>;

/// Enough of a file's start to tell its kind: a tar archive has its mark at byte 257.
const START_BYTES: u64 = 262;

/// The input as text in which ASCII stands for itself.
pub(crate) fn text(input: Source<'_>) -> Result<Source<'_>, Error> {
    let (start, input) = peek(decompress(input)?)?;
    if let Some(what) = foreign(&start) {
        return Err(Error::NotALog(what.into()));
    }
    let input = Bounded { input, read: 0, most: limits::LOG_BYTES };
    // The decoder learns the byte order from a mark, so text without one is given it.
    let mark: &[u8] = match start[..] {
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => &[],
        [1..=0x7F, 0, 1..=0x7F, 0, ..] => &[0xFF, 0xFE],
        [0, 1..=0x7F, 0, 1..=0x7F, ..] => &[0xFE, 0xFF],
        _ => return Ok(Box::new(input)),
    };
    Ok(Box::new(DecodeReaderBytes::new(mark.chain(input))))
}

fn decompress(input: Source<'_>) -> io::Result<Source<'_>> {
    let (start, input) = peek(input)?;
    Ok(match start[..] {
        [0x1F, 0x8B, ..] => Box::new(Decoder { format: "gzip", input: MultiGzDecoder::new(input) }),
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => {
            let memory_kib = limits::XZ_MEMORY_BYTES >> 10;
            let input = XzReader::new_mem_limit(BufReader::new(input), true, memory_kib);
            Box::new(Decoder { format: "xz", input })
        }
        _ => input,
    })
}

/// The start of the input, and the whole input again.
fn peek(mut input: Source<'_>) -> io::Result<(Vec<u8>, Source<'_>)> {
    let mut start = Vec::new();
    input.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(input))))
}

/// Names the binary files that people are likely to pass by mistake.
fn foreign(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [] => "it is empty",
        [0x80, 2..=5, ..] => "it is a Python pickle, such as a PyTorch memory snapshot",
        [b'P', b'K', 3, 4, ..] => "it is a zip archive or a spreadsheet; unpack it, or save it as CSV",
        [0x28, 0xB5, 0x2F, 0xFD, ..] => "it is compressed with zstd; unpack it, or use gzip or xz",
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => "it is compressed with bzip2; unpack it, or use gzip or xz",
        [0x1F, 0x8B, ..] | [0xFD, b'7', b'z', ..] => "it is compressed twice; unpack it once",
        [.., b'u', b's', b't', b'a', b'r'] if start.contains(&0) => "it is a tar archive; unpack it",
        _ => return None,
    })
}

/// Says in a decoder's errors that it was the decompression that failed.
struct Decoder<R> {
    format: &'static str,
    input: R,
}

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).map_err(|error| {
            let format = self.format;
            let message = match error.kind() {
                ErrorKind::UnexpectedEof => {
                    format!("the {format} data ends early; `{format} -dc` unpacks the part that is there")
                }
                _ => format!("the {format} data cannot be unpacked: {error}"),
            };
            io::Error::new(error.kind(), message)
        })
    }
}

/// Fails after `most` bytes, where [`Read::take`] would pretend that the input had ended.
struct Bounded<R> {
    input: R,
    read: u64,
    most: u64,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.read += count as u64;
        if self.read > self.most {
            let message = format!("the log is longer than the limit of {} bytes", self.most);
            return Err(io::Error::new(ErrorKind::FileTooLarge, message));
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_past_the_bound_is_an_error_and_not_an_end() {
        let copy = |length| {
            let input = io::repeat(b'x').take(length);
            io::copy(&mut Bounded { input, read: 0, most: 100_000 }, &mut io::sink())
        };
        assert_eq!(copy(100_000).unwrap(), 100_000);
        assert_eq!(copy(u64::MAX).unwrap_err().kind(), ErrorKind::FileTooLarge);
    }
}
