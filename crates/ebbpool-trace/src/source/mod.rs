//! From a file's bytes to its content: decompression, UTF-16 and the kind of content, all recognised by how they start.
//!
//! Everything streams, so that memory does not grow with the file.

mod unpack;

use std::cell::Cell;
use std::io::{self, Cursor, ErrorKind, Read};
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytes;

use crate::{Error, limits};

pub(crate) type Source<'a> = Box<dyn Read + 'a>;

/// Set when a source ends because its compressed data was cut short.
pub(crate) type Cut = Rc<Cell<bool>>;

pub(crate) enum Content<'a> {
    /// Text in which ASCII stands for itself.
    Text(Source<'a>, Cut),
    Json(Source<'a>, Cut),
    Page(Source<'a>, Cut),
    Pickle(Source<'a>),
}

/// Enough of a file's start to tell its kind: a tar archive has its mark at byte 257.
const START_BYTES: u64 = 262;

pub(crate) fn open(input: Source<'_>) -> Result<Content<'_>, Error> {
    let cut = Cut::default();
    let (start, input) = peek(input, START_BYTES)?;
    let (start, input) = peek(unpack::unpack(&start, input, &cut), START_BYTES)?;
    if let Some(what) = unreadable(&start) {
        return Err(Error::NotALog(what.into()));
    }
    if let [0x80, 2..=5, ..] = start[..] {
        return Ok(Content::Pickle(input));
    }
    let input = Bounded { input, read: 0, most: limits::LOG_BYTES };
    // The decoder learns the byte order from a mark, so text without one is given it.
    let mark: &[u8] = match start[..] {
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => &[],
        [1..=0x7F, 0, 1..=0x7F, 0, ..] => &[0xFF, 0xFE],
        [0, 1..=0x7F, 0, 1..=0x7F, ..] => &[0xFE, 0xFF],
        _ => return text(Box::new(input), cut),
    };
    text(Box::new(DecodeReaderBytes::new(mark.chain(input))), cut)
}

fn text(input: Source<'_>, cut: Cut) -> Result<Content<'_>, Error> {
    let (start, mut input) = peek(input, START_BYTES)?;
    let unmarked = start.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&start);
    input.read_exact(&mut [0; 3][..start.len() - unmarked.len()])?;
    let signs = unmarked.iter().filter(|byte| !byte.is_ascii_whitespace()).map(u8::to_ascii_lowercase);
    let signs: Vec<_> = signs.collect();
    let starts_with = |any: &[&str]| any.iter().any(|start| signs.starts_with(start.as_bytes()));
    Ok(match () {
        () if starts_with(&["{\"", "{}", "[{", "[]"]) => Content::Json(input, cut),
        () if starts_with(&["<!doctype", "<!--", "<html", "<head", "<script"]) => Content::Page(input, cut),
        () => Content::Text(input, cut),
    })
}

/// The first `length` bytes of the input, and the whole input again.
pub(crate) fn peek(mut input: Source<'_>, length: u64) -> io::Result<(Vec<u8>, Source<'_>)> {
    let mut start = Vec::new();
    input.by_ref().take(length).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(input))))
}

/// Names the binary files that people are likely to pass by mistake.
fn unreadable(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [] => "it is empty",
        [b'(', b'd' | b'l', b'p', b'0' | b'1', b'\n', ..] | [b'}' | b']', b'q', 0 | 1, ..] => {
            "it is a pickle of protocol 0 or 1; write it with protocol 2 or later"
        }
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive, a spreadsheet or from torch.save; unpack it, or save it as CSV or with pickle.dump"
        }
        [0x28, 0xB5, 0x2F, 0xFD, ..] => "it is compressed with zstd; unpack it, or use gzip or xz",
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => "it is compressed with bzip2; unpack it, or use gzip or xz",
        [0x1F, 0x8B, ..] | [0xFD, b'7', b'z', ..] => "it is compressed twice; unpack it once",
        [.., b'u', b's', b't', b'a', b'r'] if start.contains(&0) => "it is a tar archive; unpack it",
        _ => return None,
    })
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
