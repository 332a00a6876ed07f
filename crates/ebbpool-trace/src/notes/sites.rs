//! Keeps each distinct frame and call site once.
//!
//! Past the limits, what is new goes under one label, so memory is bounded and no input is refused for its sites.

use std::hash::Hash;

use foldhash::HashMap;

use crate::Frame;
use crate::limits::{FRAMES, NAME_BYTES, SITES};

const OTHERS: &str = "(others, past the limit)";

#[derive(Default)]
pub(crate) struct Sites {
    frames: HashMap<Frame, u32>,
    sites: HashMap<Vec<u32>, u32>,
    /// The site of each label and of each location as a table spells it, so that a row costs one lookup.
    spelled: [HashMap<Box<[u8]>, u32>; 2],
    others: Option<u32>,
}

impl Sites {
    pub fn frame(&mut self, name: &[u8], file: &[u8], line: u32) -> u32 {
        let frame = Frame { name: shorten(name), file: shorten(file), line };
        match self.frames.get(&frame) {
            Some(&known) => known,
            // One place is kept for the others.
            None if self.frames.len() + 1 < FRAMES => index(&mut self.frames, frame),
            None => self.other_frames(),
        }
    }

    /// `None` if there are no frames.
    pub fn site(&mut self, frames: &[u32]) -> Option<u32> {
        (!frames.is_empty()).then(|| match self.sites.get(frames) {
            Some(&known) => known,
            None if self.is_full() => self.other_sites(),
            None => index(&mut self.sites, frames.to_vec()),
        })
    }

    pub fn label(&mut self, text: &[u8]) -> Option<u32> {
        self.spelled(0, text, |sites, text| sites.frame(text, b"", 0))
    }

    /// `FILE:LINE`, or else a label.
    pub fn location(&mut self, text: &[u8]) -> Option<u32> {
        self.spelled(1, text, |sites, text| {
            let parts = str::from_utf8(text).ok().and_then(|text| text.rsplit_once(':'));
            match parts.and_then(|(file, line)| Some((file, line.parse().ok()?))) {
                Some((file, line)) => sites.frame(b"", file.as_bytes(), line),
                None => sites.frame(text, b"", 0),
            }
        })
    }

    /// The site with no frames.
    pub fn unknown(&mut self) -> u32 {
        index(&mut self.sites, Vec::new())
    }

    pub fn finish(self) -> (Vec<Vec<u32>>, Vec<Frame>) {
        (in_order(self.sites), in_order(self.frames))
    }

    #[inline]
    fn spelled(&mut self, kind: usize, text: &[u8], frame: impl FnOnce(&mut Self, &[u8]) -> u32) -> Option<u32> {
        if text.is_empty() {
            return None;
        }
        // One byte more than is kept, so that the name is marked as shortened.
        let text = &text[..text.len().min(NAME_BYTES + 1)];
        if let Some(&known) = self.spelled[kind].get(text) {
            return Some(known);
        }
        if self.is_full() || self.spelled[kind].len() == SITES {
            return Some(self.other_sites());
        }
        let frame = frame(self, text);
        let site = self.site(&[frame])?;
        self.spelled[kind].insert(text.into(), site);
        Some(site)
    }

    /// Two places are kept, for the others and the unknown.
    fn is_full(&self) -> bool {
        self.sites.len() + 2 >= SITES
    }

    fn other_frames(&mut self) -> u32 {
        index(&mut self.frames, Frame { name: OTHERS.into(), ..Frame::default() })
    }

    fn other_sites(&mut self) -> u32 {
        if let Some(site) = self.others {
            return site;
        }
        let frames = vec![self.other_frames()];
        *self.others.insert(index(&mut self.sites, frames))
    }
}

/// A name from the input, as text of a bounded length.
pub(crate) fn shorten(name: &[u8]) -> String {
    let start = String::from_utf8_lossy(&name[..name.len().min(NAME_BYTES)]);
    if name.len() > NAME_BYTES { format!("{start}...") } else { start.into_owned() }
}

fn index<T: Hash + Eq>(known: &mut HashMap<T, u32>, item: T) -> u32 {
    let next = known.len() as u32;
    *known.entry(item).or_insert(next)
}

fn in_order<T: Default + Clone>(known: HashMap<T, u32>) -> Vec<T> {
    let mut items = vec![T::default(); known.len()];
    for (item, index) in known {
        items[index as usize] = item;
    }
    items
}
