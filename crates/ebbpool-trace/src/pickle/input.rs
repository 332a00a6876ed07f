//! A pickle's bytes. A length that the file declares is only ever counted down, never allocated.

use std::io::{ErrorKind, Read};

use crate::Error;
use crate::limits::PICKLE_BYTES;
use crate::source::Source;

pub(super) struct Input<'a> {
    source: Source<'a>,
    buffer: Box<[u8]>,
    /// `buffer[next..filled]` has been read and not yet parsed.
    next: usize,
    filled: usize,
    /// The bytes that came before the buffer.
    before: u64,
}

impl<'a> Input<'a> {
    pub fn new(source: Source<'a>) -> Self {
        Self { source, buffer: vec![0; 64 << 10].into(), next: 0, filled: 0, before: 0 }
    }

    pub fn offset(&self) -> u64 {
        self.before + self.next as u64
    }

    #[cold]
    pub fn refuse(&self, cause: impl Into<String>) -> Error {
        Error::Pickle { offset: self.offset(), cause: cause.into() }
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        match self.buffer[self.next..self.filled].first_chunk() {
            Some(&bytes) => {
                self.next += N;
                Ok(bytes)
            }
            None => self.array_across_buffers(),
        }
    }

    /// Passes the next `length` bytes to `sink`, in pieces.
    #[inline]
    pub fn pieces(&mut self, mut length: u64, mut sink: impl FnMut(&[u8])) -> Result<(), Error> {
        while length > 0 {
            if self.at_end()? {
                return Err(self.refuse("it ends early, and a part of a pickle cannot be used"));
            }
            let count = length.min((self.filled - self.next) as u64) as usize;
            sink(&self.buffer[self.next..][..count]);
            self.next += count;
            length -= count as u64;
        }
        Ok(())
    }

    /// Up to a line feed, or the first 256 bytes of a longer line.
    pub fn line(&mut self) -> Result<Vec<u8>, Error> {
        let mut line = Vec::new();
        while line.len() < 256 {
            match self.array()? {
                [b'\n'] => break,
                [byte] => line.push(byte),
            }
        }
        Ok(line)
    }

    #[inline]
    pub fn at_end(&mut self) -> Result<bool, Error> {
        if self.next == self.filled {
            self.refill()?;
        }
        Ok(self.filled == 0)
    }

    #[cold]
    fn array_across_buffers<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = Vec::new();
        self.pieces(N as u64, |piece| bytes.extend_from_slice(piece))?;
        Ok(std::array::from_fn(|index| bytes[index]))
    }

    #[cold]
    fn refill(&mut self) -> Result<(), Error> {
        self.before += self.filled as u64;
        self.next = 0;
        self.filled = loop {
            match self.source.read(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        if self.before + self.filled as u64 > PICKLE_BYTES {
            return Err(self.refuse(format!("it is longer than the limit of {} GiB", PICKLE_BYTES >> 30)));
        }
        Ok(())
    }
}
