//! The host's side of a gate: a word of mapped memory that a kernel waits on.
//!
//! A word only ever rises, and a gate waits for the value after its present one. So a word can
//! serve a new gate at once, even if the last one's kernel has not yet run.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::Error;

/// How many gates can be closed at once.
pub(crate) const WORDS: usize = 512;

/// The words that no closed gate is using.
pub(crate) struct SpareWords(Mutex<Vec<usize>>);

impl SpareWords {
    pub fn all() -> Self {
        Self(Mutex::new((0..WORDS).collect()))
    }

    pub fn close<'a>(&'a self, words: &'a [AtomicU64; WORDS]) -> Result<Gate<'a>, Error> {
        let index = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let index = index.ok_or(Error::TooManyGates)?;
        let word = &words[index];
        Ok(Gate { spare: self, word, index, ticket: word.load(Ordering::SeqCst) + 1 })
    }
}

/// Holds up a stream until it is opened or dropped.
#[must_use = "a gate opens when it is dropped"]
pub struct Gate<'a> {
    spare: &'a SpareWords,
    word: &'a AtomicU64,
    pub(crate) index: usize,
    pub(crate) ticket: u64,
}

impl Gate<'_> {
    /// Lets the stream go on. It makes no driver call, so it works while another thread is in one.
    pub fn open(self) {}
}

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        self.word.store(self.ticket, Ordering::SeqCst);
        self.spare.0.lock().unwrap_or_else(PoisonError::into_inner).push(self.index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reusing_a_word_does_not_close_its_last_gate_again() {
        let (spare, words) = (SpareWords::all(), [const { AtomicU64::new(0) }; WORDS]);
        let is_open = |index: usize, ticket| words[index].load(Ordering::SeqCst) >= ticket;
        let first = spare.close(&words).unwrap();
        let (index, ticket) = (first.index, first.ticket);
        assert!(!is_open(index, ticket));
        first.open();
        let second = spare.close(&words).unwrap();
        assert_eq!(second.index, index);
        assert!(is_open(index, ticket) && !is_open(index, second.ticket));
    }
}
