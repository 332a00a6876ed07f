//! The page that PyTorch's memory viewer writes, which has a snapshot in base64. It is only searched as text.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use base64::engine::general_purpose::STANDARD;
use base64::read::DecoderReader;

use crate::limits::PAGE_TEXT_BYTES;
use crate::source::{Cut, Source};
use crate::{Error, ReadOptions, Trace, foreign, snapshot, source};

const KEY: &[u8] = b"base64";

pub(crate) fn read(page: Source<'_>, cut: &Cut, options: &ReadOptions) -> Result<Trace, Error> {
    let (start, page) = source::peek(page, foreign::START_BYTES)?;
    let mut page = BufReader::new(page);
    if !skip_to_snapshot(&mut page)? {
        foreign::refuse(&start[..])?;
        return Err(Error::NotALog(format!(
            "it is a web page with no snapshot in its first {} MiB; give the file that torch.cuda._memory_viz wrote, or \
             the pickle",
            PAGE_TEXT_BYTES >> 20
        )));
    }
    let mut text = Quoted { input: &mut page, is_cut: false };
    let trace =
        snapshot::read(Box::new(DecoderReader::new(&mut text, &STANDARD)), options).map_err(|error| match error {
            _ if text.is_cut || cut.get() => {
                Error::Snapshot("the page ends inside it, and a part cannot be used".into())
            }
            Error::Io(error) if error.kind() == ErrorKind::InvalidData => {
                Error::Snapshot(format!("its base64 in the page is damaged: {}", error.to_string().escape_debug()))
            }
            other => other,
        })?;
    if skip_to_snapshot(&mut page)? {
        return Err(Error::Snapshot("the page has several; give the pickle of one, or a page of that alone".into()));
    }
    Ok(trace)
}

/// Reads past the opening quote of the next value of the key `base64`. False if none comes within the limit.
fn skip_to_snapshot(page: &mut impl BufRead) -> io::Result<bool> {
    let (mut page, mut piece, mut after_key) = (page.take(PAGE_TEXT_BYTES), Vec::new(), false);
    while page.read_until(b'"', &mut piece)? > 0 {
        let text = piece.strip_suffix(b"\"").unwrap_or_default();
        if after_key && text.trim_ascii() == b":" {
            return Ok(true);
        }
        after_key = text == KEY;
        piece.clear();
    }
    Ok(false)
}

/// Ends at the next quote, which it leaves unread.
struct Quoted<R> {
    input: R,
    is_cut: bool,
}

impl<R: BufRead> Read for Quoted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let ready = self.input.fill_buf()?;
        self.is_cut = ready.is_empty();
        let ready = &ready[..ready.len().min(buffer.len())];
        let count = memchr::memchr(b'"', ready).unwrap_or(ready.len());
        buffer[..count].copy_from_slice(&ready[..count]);
        self.input.consume(count);
        Ok(count)
    }
}
