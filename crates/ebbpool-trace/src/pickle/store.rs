//! A pickle's data, in a few flat vectors.
//!
//! A [`Value`] is four bytes and owns nothing. So what the pickle shares stays shared, a cycle is harmless, and
//! nothing recurses, not even a drop.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A whole number that fits in the value itself.
    Small,
    /// Any other that fits in 64 bits with no sign.
    Large,
    Text,
    /// A list, a tuple or a set.
    List,
    Dict,
    None,
    /// The class `collections.OrderedDict`, as a name and no more.
    OrderedDict,
    /// What no snapshot needs, such as a float or a negative number.
    Other,
}

/// A [`Kind`] in the low bits, and above it a number or an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value(u32);

impl Value {
    const KIND_BITS: u32 = 3;
    const PAYLOADS: u64 = 1 << (32 - Self::KIND_BITS);
    pub const NONE: Self = Self::new(Kind::None, 0);
    pub(super) const ORDERED_DICT: Self = Self::new(Kind::OrderedDict, 0);
    pub(super) const OTHER: Self = Self::new(Kind::Other, 0);

    const fn new(kind: Kind, payload: usize) -> Self {
        // What is indexed takes four bytes or more.
        const _: () = assert!(crate::limits::PICKLE_MEMORY_BYTES as u64 / 2 <= Value::PAYLOADS);
        Self((payload as u32) << Self::KIND_BITS | kind as u32)
    }

    #[inline]
    pub fn kind(self) -> Kind {
        use Kind::*;
        [Small, Large, Text, List, Dict, None, OrderedDict, Other][self.0 as usize % (1 << Self::KIND_BITS)]
    }

    /// Of a list or a dict, its identity: below [`Store::containers`].
    #[inline]
    pub fn index(self) -> usize {
        (self.0 >> Self::KIND_BITS) as usize
    }
}

const NO_RUN: u32 = u32::MAX;
const RECENT_RUNS: usize = 1 << 14;

/// The items that one opcode added to a container.
#[derive(Clone, Copy)]
struct Run {
    start: u32,
    len: u32,
    next: u32,
}

/// A chain of runs. A dict's items are keys and values in turn.
struct Container {
    first: u32,
    last: u32,
}

#[derive(Default)]
pub(crate) struct Store {
    numbers: Vec<u64>,
    text: Vec<u8>,
    text_ends: Vec<u32>,
    containers: Vec<Container>,
    runs: Vec<Run>,
    items: Vec<Value>,
    /// Where the items of recent lists start, by their hash. Each event has a list of frames of its own, but few
    /// differ, and these lists are most of a snapshot.
    recent: Vec<u32>,
    hasher: RandomState,
}

impl Store {
    pub fn containers(&self) -> usize {
        self.containers.len()
    }

    #[inline]
    pub fn number(&self, value: Value) -> Option<u64> {
        match value.kind() {
            Kind::Small => Some(value.index() as u64),
            Kind::Large => Some(self.numbers[value.index()]),
            _ => None,
        }
    }

    #[inline]
    pub fn text(&self, value: Value) -> Option<&[u8]> {
        (value.kind() == Kind::Text).then(|| {
            let start = value.index().checked_sub(1).map_or(0, |before| self.text_ends[before]);
            &self.text[start as usize..self.text_ends[value.index()] as usize]
        })
    }

    /// The items of a list. Anything else has none.
    pub fn items(&self, list: Value) -> impl Iterator<Item = Value> {
        self.runs(list, Kind::List).flatten().copied()
    }

    /// The keys and values of a dict. Anything else has none.
    pub fn entries(&self, dict: Value) -> impl Iterator<Item = (Value, Value)> {
        self.runs(dict, Kind::Dict).flat_map(|run| run.chunks_exact(2)).map(|pair| (pair[0], pair[1]))
    }

    fn runs(&self, container: Value, kind: Kind) -> impl Iterator<Item = &[Value]> {
        let first = if container.kind() == kind { self.containers[container.index()].first } else { NO_RUN };
        let run = |index: u32| self.runs.get(index as usize);
        std::iter::successors(run(first), move |before| run(before.next))
            .map(|run| &self.items[run.start as usize..][..run.len as usize])
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.numbers)
            + self.text.len()
            + size_of_val(&*self.text_ends)
            + size_of_val(&*self.containers)
            + size_of_val(&*self.runs)
            + size_of_val(&*self.items)
    }

    #[inline]
    pub(super) fn add_number(&mut self, number: u64) -> Value {
        if number < Value::PAYLOADS {
            return Value::new(Kind::Small, number as usize);
        }
        self.numbers.push(number);
        Value::new(Kind::Large, self.numbers.len() - 1)
    }

    pub(super) fn extend_text(&mut self, piece: &[u8]) {
        self.text.extend_from_slice(piece);
    }

    /// Makes a value of the pieces since the last call.
    pub(super) fn end_text(&mut self) -> Value {
        self.text_ends.push(self.text.len() as u32);
        Value::new(Kind::Text, self.text_ends.len() - 1)
    }

    pub(super) fn add_container(&mut self, kind: Kind) -> Value {
        self.containers.push(Container { first: NO_RUN, last: NO_RUN });
        Value::new(kind, self.containers.len() - 1)
    }

    pub(super) fn extend(&mut self, container: Value, items: &[Value]) {
        if items.is_empty() {
            return;
        }
        let mut start = self.items.len() as u32;
        if container.kind() == Kind::List {
            self.recent.resize(RECENT_RUNS, 0);
            let recent = &mut self.recent[self.hasher.hash_one(items) as usize % RECENT_RUNS];
            if self.items[*recent as usize..].starts_with(items) {
                start = *recent;
            }
            *recent = start;
        }
        if start as usize == self.items.len() {
            self.items.extend_from_slice(items);
        }
        let run = self.runs.len() as u32;
        self.runs.push(Run { start, len: items.len() as u32, next: NO_RUN });
        let container = &mut self.containers[container.index()];
        match std::mem::replace(&mut container.last, run) {
            NO_RUN => container.first = run,
            last => self.runs[last as usize].next = run,
        }
    }
}
