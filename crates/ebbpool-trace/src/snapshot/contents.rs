//! Takes each device's segments, blocks and events out of a snapshot's pickle.
//!
//! A value that a figure rests on is refused if it is missing or of the wrong type. One that only adds detail is
//! then left out.

use std::ops::Range;

use foldhash::HashMap;

use crate::devices::Devices;
use crate::limits::PICKLE_KEYS;
use crate::pickle::{Kind, Store, Value};
use crate::{DeviceChoice, Error};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Allocate,
    RequestFree,
    Free,
    Take,
    Release,
    Fail,
}

/// Its end fits in 64 bits.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub frames: Value,
}

impl Block {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.size
    }
}

/// What the file says of a range that is held.
#[derive(Clone, Copy, Default)]
pub(super) struct Segment {
    /// Numbered from 1, and 0 for none.
    pub private_pool: u16,
    pub is_expandable: bool,
    pub is_small: bool,
}

pub(super) struct Event {
    pub segment: Segment,
    pub verb: Verb,
    pub block: Block,
    pub time_us: Value,
    pub device_free: Value,
}

#[derive(Default)]
pub(super) struct Contents {
    pub events: Vec<Event>,
    /// What was held when the snapshot was taken.
    pub segments: Vec<(Range<u64>, Segment)>,
    /// What was live then, and whether the program had freed it.
    pub blocks: Vec<(Block, bool)>,
    /// The segments whose blocks do not add up to them.
    pub uneven_segments: u64,
}

pub(super) fn read(store: &Store, root: Value, device: DeviceChoice) -> Result<Devices<Contents>, Error> {
    let mut reader =
        Reader { store, devices: Devices::new(device), visits_left: store.containers(), pools: HashMap::default() };
    let (segments, traces) = match (root.kind(), fields(store, root, ["segments", "device_traces"])) {
        // Before there were traces, a snapshot was its list of segments.
        (Kind::List, _) if store.items(root).take(1).all(|first| is_segment(store, first)) => (root, Value::NONE),
        (_, Ok([segments, traces])) if [segments, traces] != [Value::NONE; 2] => (segments, traces),
        _ => return Err(Error::NotALog("it is a Python pickle with no \"segments\" or \"device_traces\"".into())),
    };
    reader.segments(segments).and_then(|()| reader.traces(traces)).map_err(Error::Snapshot)?;
    Ok(reader.devices)
}

/// The values of a dict under `keys`, with `None` for those that it lacks.
#[inline]
pub(super) fn fields<const N: usize>(store: &Store, dict: Value, keys: [&str; N]) -> Result<[Value; N], String> {
    if dict.kind() != Kind::Dict {
        return Err("it is not a dict".into());
    }
    let mut values = [Value::NONE; N];
    for (count, (key, value)) in store.entries(dict).enumerate() {
        if count == PICKLE_KEYS {
            return Err(format!("more than the limit of {PICKLE_KEYS} keys"));
        }
        let key = store.text(key).unwrap_or_default();
        if let Some(index) = keys.iter().position(|wanted| wanted.as_bytes() == key) {
            values[index] = value;
        }
    }
    Ok(values)
}

fn is_segment(store: &Store, value: Value) -> bool {
    fields(store, value, ["blocks"]).is_ok_and(|[blocks]| blocks != Value::NONE)
}

struct Reader<'a> {
    store: &'a Store,
    devices: Devices<Contents>,
    /// Each segment, block and event is a dict of its own. A small pickle that shared them could stand for any number.
    visits_left: usize,
    /// The number of each private pool.
    pools: HashMap<[u64; 2], u16>,
}

impl<'a> Reader<'a> {
    fn segments(&mut self, segments: Value) -> Result<(), String> {
        for (index, segment) in self.list("segments", segments)? {
            self.segment(segment).map_err(|cause| format!("segments[{index}]: {cause}"))?;
        }
        Ok(())
    }

    fn segment(&mut self, segment: Value) -> Result<(), String> {
        let keys =
            ["device", "address", "total_size", "stream", "blocks", "is_expandable", "segment_type", "segment_pool_id"];
        let [device, address, size, stream, blocks, expandable, class, pool] = self.visit(segment, keys)?;
        let device = self.optional("device", device)?.unwrap_or(0);
        if self.devices.part(device)?.is_none() {
            return Ok(());
        }
        let mut next = self.number("address", address)?;
        let range = next..end(next, self.number("total_size", size)?)?;
        let stream = self.optional("stream", stream)?.unwrap_or(0);
        if blocks == Value::NONE {
            return Err("it has no \"blocks\"".into());
        }
        let mut live = Vec::new();
        for (index, block) in self.list("blocks", blocks)? {
            next = self.block(block, next, stream, &mut live).map_err(|cause| format!("blocks[{index}]: {cause}"))?;
        }
        let (is_expandable, is_small) = (expandable == Value::TRUE, self.store.text(class) == Some(b"small"));
        let segment = Segment { private_pool: self.private_pool(pool), is_expandable, is_small };
        if let Some(contents) = self.devices.part(device)? {
            contents.uneven_segments += u64::from(next != range.end);
            contents.segments.push((range, segment));
            contents.blocks.append(&mut live);
        }
        Ok(())
    }

    /// An id is a pair of numbers, and zeros for no private pool. Pools past 65,535 share the last number.
    fn private_pool(&mut self, id: Value) -> u16 {
        let mut numbers = self.store.items(id).map(|part| self.store.number(part));
        match [(); 2].map(|()| numbers.next().flatten().unwrap_or(0)) {
            [0, 0] => 0,
            id => {
                let next = u16::try_from(self.pools.len() + 1).unwrap_or(u16::MAX);
                *self.pools.entry(id).or_insert(next)
            }
        }
    }

    /// Adds the block to `live` if it is, and gives its end. Older files give no address, and there a block starts at the
    /// end of the one before.
    fn block(&mut self, block: Value, after: u64, stream: u64, live: &mut Vec<(Block, bool)>) -> Result<u64, String> {
        let [address, size, requested, state, frames, history] =
            self.visit(block, ["address", "size", "requested_size", "state", "frames", "history"])?;
        let address = self.optional("address", address)?.unwrap_or(after);
        let rounded = self.number("size", size)?;
        let state = self.store.text(state).ok_or("it has no \"state\"")?;
        if state != b"inactive" {
            let [real_size, old_frames] = match self.store.items(history).next() {
                Some(latest) => fields(self.store, latest, ["real_size", "frames"])?,
                None => [Value::NONE; 2],
            };
            let sizes = [self.optional("requested_size", requested)?, self.optional("real_size", real_size)?];
            let size = sizes.into_iter().flatten().find(|&size| size > 0).unwrap_or(rounded);
            let frames = if frames == Value::NONE { old_frames } else { frames };
            end(address, size)?;
            if size > 0 {
                live.push((Block { address, size, stream, frames }, state.ends_with(b"_free")));
            }
        }
        end(address, rounded)
    }

    fn traces(&mut self, traces: Value) -> Result<(), String> {
        for (device, trace) in self.list("device_traces", traces)? {
            for (index, event) in self.list("device_traces", trace)? {
                match self.event(device, event) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(cause) => return Err(format!("device_traces[{device}][{index}]: {cause}")),
                }
            }
        }
        Ok(())
    }

    /// False if the device is not one to read.
    fn event(&mut self, device: usize, event: Value) -> Result<bool, String> {
        let [action, address, size, stream, time_us, frames, device_free, pool] =
            self.visit(event, ["action", "addr", "size", "stream", "time_us", "frames", "device_free", "pool_id"])?;
        let verb = match self.store.text(action).ok_or("it has no \"action\"")? {
            b"alloc" => Verb::Allocate,
            b"free_requested" => Verb::RequestFree,
            b"free_completed" => Verb::Free,
            b"segment_alloc" | b"segment_map" => Verb::Take,
            b"segment_free" | b"segment_unmap" => Verb::Release,
            b"oom" => Verb::Fail,
            _ => return Ok(true),
        };
        if self.devices.part(device as u64)?.is_none() {
            return Ok(false);
        }
        let is_expandable = matches!(self.store.text(action), Some(b"segment_map" | b"segment_unmap"));
        let address = if verb == Verb::Fail { 0 } else { self.number("addr", address)? };
        let (size, stream) = (self.number("size", size)?, self.optional("stream", stream)?.unwrap_or(0));
        end(address, size)?;
        let segment = Segment { private_pool: self.private_pool(pool), is_expandable, is_small: false };
        let event = Event { segment, verb, block: Block { address, size, stream, frames }, time_us, device_free };
        if let Some(contents) = self.devices.part(device as u64)? {
            contents.events.push(event);
        }
        Ok(true)
    }

    #[inline]
    fn visit<const N: usize>(&mut self, dict: Value, keys: [&str; N]) -> Result<[Value; N], String> {
        let values = fields(self.store, dict, keys)?;
        const SHARED: &str = "the same dicts are listed over and over, as in no snapshot that PyTorch writes";
        self.visits_left = self.visits_left.checked_sub(1).ok_or(SHARED)?;
        Ok(values)
    }

    /// A list that is missing is empty.
    fn list(&self, key: &str, list: Value) -> Result<impl Iterator<Item = (usize, Value)> + use<'a>, String> {
        match list.kind() {
            Kind::List | Kind::None => Ok(self.store.items(list).enumerate()),
            _ => Err(format!("{key:?} holds something other than a list")),
        }
    }

    fn number(&self, key: &str, value: Value) -> Result<u64, String> {
        self.optional(key, value)?.ok_or_else(|| format!("it has no {key:?}"))
    }

    fn optional(&self, key: &str, value: Value) -> Result<Option<u64>, String> {
        match self.store.number(value) {
            None if value != Value::NONE => Err(format!("{key:?} is not a whole number from 0 to 2^64 - 1")),
            number => Ok(number),
        }
    }
}

fn end(address: u64, size: u64) -> Result<u64, String> {
    address.checked_add(size).ok_or_else(|| format!("{size} bytes at {address:#x} end past 64 bits"))
}
