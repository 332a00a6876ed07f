//! The call stacks that the page shows.
//!
//! A trace may have more text than a page can hold. So stacks are numbered as they are asked for, the tables' first, until
//! a budget is spent.

use ebbpool_trace::Details;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::census::Origin;
use crate::names::{self, NO_STACK};

/// In JSON.
const BUDGET_BYTES: usize = 1_500_000;
const DEPTH: usize = 64;

/// Why a block has no stack. These are the page's first sites.
const REASONS: [&str; 3] = [
    "Allocated before the recording began, or before the oldest event that was kept.",
    "The file has no call stack or label for this.",
    "The file has a call stack for this, but more of them than the page has room for.",
];

#[derive(Default, Serialize)]
pub struct Site {
    name: String,
    /// Innermost first, as are `frames`.
    own: Vec<u32>,
    frames: Vec<u32>,
    reason: Option<&'static str>,
}

pub struct Sites<'a> {
    details: &'a Details,
    numbers: FxHashMap<u32, u32>,
    frame_numbers: FxHashMap<u32, u32>,
    spent: usize,
    pub sites: Vec<Site>,
    pub frames: Vec<String>,
}

impl<'a> Sites<'a> {
    pub fn new(details: &'a Details) -> Self {
        let (numbers, frame_numbers, frames) = Default::default();
        let sites =
            REASONS.map(|reason| Site { name: NO_STACK.into(), reason: Some(reason), ..Site::default() }).into();
        Self { details, numbers, frame_numbers, spent: 0, sites, frames }
    }

    /// Its index in the page's sites.
    pub fn number(&mut self, origin: Origin) -> u32 {
        let site = match origin {
            Origin::Earlier => return 0,
            Origin::Unknown => return 1,
            Origin::Site(site) => site,
        };
        match self.numbers.get(&site) {
            Some(&number) => return number,
            None if self.spent > BUDGET_BYTES => return 2,
            None => {}
        }
        // Of a deep stack, the native frames go first, as they say the least.
        let (details, own) = (self.details, names::own_frames(self.details, site));
        let stack = &details.sites[site as usize];
        let is_python = |frame: &u32| names::is_python(&details.frames[*frame as usize]);
        let mut native = 0..DEPTH.saturating_sub(stack.iter().filter(|frame| is_python(frame)).count());
        let shown = stack.iter().filter(|frame| is_python(frame) || native.next().is_some());
        let frames = Vec::from_iter(shown.take(DEPTH).map(|&frame| self.frame(frame)));
        let own = Vec::from_iter(own.into_iter().take(DEPTH).map(|frame| self.frame(frame)));
        let name = names::name(details, origin);
        self.spent += json_len(&name) + 8 * (frames.len() + own.len()) + 48;
        self.sites.push(Site { name, own, frames, reason: None });
        *self.numbers.entry(site).or_insert(self.sites.len() as u32 - 1)
    }

    fn frame(&mut self, frame: u32) -> u32 {
        *self.frame_numbers.entry(frame).or_insert_with(|| {
            let frame = &self.details.frames[frame as usize];
            let text = names::describe(frame, &frame.file);
            self.spent += json_len(&text) + 1;
            self.frames.push(text);
            self.frames.len() as u32 - 1
        })
    }
}

/// No less than the page spends on `text`.
fn json_len(text: &str) -> usize {
    2 + text.bytes().map(|byte| if matches!(byte, ..b' ' | b'<' | b'"' | b'\\') { 6 } else { 1 }).sum::<usize>()
}
