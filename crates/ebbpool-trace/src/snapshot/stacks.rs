//! Turns a snapshot's lists of frames into sites. Each list and each frame is looked into once, however often the
//! pickle refers to it.

use super::contents::fields;
use crate::limits::SITE_FRAMES;
use crate::notes::Sites;
use crate::pickle::{Kind, Store, Value};

const UNSEEN: u32 = u32::MAX;
const NOTHING: u32 = u32::MAX - 1;

pub(super) struct Stacks<'a> {
    store: &'a Store,
    /// By identity, each list's site and each dict's frame.
    known: Vec<u32>,
}

impl<'a> Stacks<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, known: vec![UNSEEN; store.containers()] }
    }

    pub fn site(&mut self, list: Value, sites: &mut Sites) -> Option<u32> {
        self.once(list, Kind::List, |this| {
            let frames = this.store.items(list).take(SITE_FRAMES).filter_map(|frame| this.frame(frame, sites));
            let frames: Vec<_> = frames.collect();
            sites.site(&frames)
        })
    }

    fn frame(&mut self, dict: Value, sites: &mut Sites) -> Option<u32> {
        self.once(dict, Kind::Dict, |Self { store, .. }| {
            let [name, file, line] = fields(store, dict, ["name", "filename", "line"]).ok()?;
            let [name, file] = [name, file].map(|text| store.text(text).unwrap_or_default());
            let line = store.number(line).and_then(|line| line.try_into().ok());
            // That is what the unwinder calls a file that it does not know.
            Some(sites.frame(name, if file == b"??" { b"" } else { file }, line.unwrap_or(0)))
        })
    }

    #[inline]
    fn once(&mut self, value: Value, kind: Kind, find: impl FnOnce(&mut Self) -> Option<u32>) -> Option<u32> {
        if value.kind() != kind {
            return None;
        }
        if self.known[value.index()] == UNSEEN {
            self.known[value.index()] = find(self).unwrap_or(NOTHING);
        }
        Some(self.known[value.index()]).filter(|&found| found != NOTHING)
    }
}
