//! PyTorch's memory snapshots: the heap at one moment, and the last events that led to it.
//!
//! The trace starts with the blocks that were live before the first event, and ends with every block live that the
//! snapshot shows as live.

mod contents;
mod segments;
mod stacks;
mod start;

use foldhash::HashMap;

use self::contents::{Block, Contents, Event, Verb};
use self::segments::Segments;
use self::stacks::Stacks;
use crate::builder::{Builder, Live};
use crate::notes::{Held, Notes};
use crate::pickle::{self, Store};
use crate::source::Source;
use crate::streams::Streams;
use crate::{Contradiction, Details, Error, Failure, Format, ReadOptions, Trace};

pub(crate) fn read(source: Source<'_>, options: &ReadOptions) -> Result<Trace, Error> {
    let (store, root) = pickle::parse(source)?;
    let follow = |contents: &Contents, details: bool| {
        let heap = Heap {
            store: &store,
            trace: Builder::default(),
            streams: Streams::default(),
            live: HashMap::default(),
            segments: Segments::new(contents),
            held: Held::default(),
            notes: details.then(|| (Notes::new(), Stacks::new(&store))),
        };
        heap.follow(contents).map_err(Error::Snapshot)
    };
    let devices = contents::read(&store, root, options.device)?;
    let (contents, picked) = devices.pick(|contents| Ok(follow(contents, false)?.figures))?;
    Ok(picked.note_in(follow(&contents, options.details)?))
}

struct Heap<'a> {
    store: &'a Store,
    trace: Builder,
    streams: Streams<u64>,
    /// Each live block by its address, and whether it is pending.
    live: HashMap<u64, (Live, bool)>,
    segments: Segments,
    held: Held,
    notes: Option<(Notes<u64>, Stacks<'a>)>,
}

impl Heap<'_> {
    fn follow(mut self, contents: &Contents) -> Result<Trace, String> {
        for range in start::held(contents) {
            self.held.take(0, range.clone(), self.segments.at_start(&range));
        }
        for block in start::blocks(contents) {
            self.allocate(&block)?;
        }
        let (earlier, earlier_heap) = (self.trace.op_count(), self.held.event_count());
        for (index, event) in contents.events.iter().enumerate() {
            self.apply(event, contents.events.get(index + 1))?;
        }
        // These add something only if the recording stopped before the snapshot was taken.
        for (range, segment) in &contents.segments {
            self.held.take(self.trace.op_count(), range.clone(), self.segments.kind(range, *segment));
        }
        for (block, pending) in &contents.blocks {
            if !self.live.contains_key(&block.address) {
                self.allocate(block)?;
            }
            if *pending {
                self.mark_pending(block.address);
            }
        }

        let contradictions = self.contradictions(contents);
        let details = self.notes.map_or_else(Details::default, |(notes, _)| Details {
            heap: self.held.finish(),
            earlier,
            earlier_heap,
            contradictions,
            ..notes.finish(self.trace.op_count(), &self.streams)
        });
        Ok(Trace { format: Format::Snapshot, details, ..self.trace.finish() })
    }

    fn contradictions(&mut self, contents: &Contents) -> Vec<Contradiction> {
        contents.blocks.iter().for_each(|(block, _)| _ = self.live.remove(&block.address));
        let (bytes, segments) = (self.live.values().map(|(live, _)| live.size()).sum(), contents.uneven_segments);
        let missing = (bytes > 0 && !contents.segments.is_empty()).then_some(Contradiction::MissingAtEnd { bytes });
        missing.into_iter().chain((segments > 0).then_some(Contradiction::SegmentSizes { segments })).collect()
    }

    fn apply(&mut self, event: &Event, next: Option<&Event>) -> Result<(), String> {
        let (block, at) = (&event.block, self.trace.op_count());
        match event.verb {
            Verb::Fail => self.fail(event),
            Verb::Take => self.held.take(at, block.range(), self.segments.next_taken(&block.range())),
            _ if block.size == 0 => {}
            Verb::Allocate => self.allocate(block)?,
            Verb::Free => match self.live.remove(&block.address) {
                Some((live, _)) => self.trace.free(live, self.streams.number(block.stream, u64::to_string)?),
                None => self.trace.figures().unmatched_frees += 1,
            },
            Verb::RequestFree => {
                if !next.is_some_and(|next| next.verb == Verb::Free && next.block.address == block.address) {
                    self.mark_pending(block.address);
                }
            }
            Verb::Release => self.held.release(at, block.range()),
        }
        if let Some((notes, _)) = &mut self.notes
            && self.trace.op_count() > at
        {
            notes.time(self.trace.op_count(), || Some(self.store.number(event.time_us)? as f64 / 1e6));
        }
        Ok(())
    }

    fn allocate(&mut self, block: &Block) -> Result<(), String> {
        let stream = self.streams.number(block.stream, u64::to_string)?;
        if let Some((earlier, _)) = self.live.remove(&block.address) {
            self.trace.free_missing(earlier);
        }
        self.live.insert(block.address, (self.trace.try_allocate(block.size, stream)?, false));
        if let Some((notes, stacks)) = &mut self.notes {
            let site = stacks.site(block.frames, &mut notes.sites);
            notes.allocation(Some(block.address), site);
        }
        Ok(())
    }

    fn mark_pending(&mut self, address: u64) {
        if let Some((live, pending @ false)) = self.live.get_mut(&address) {
            *pending = true;
            self.held.pending(self.trace.op_count(), address..address + live.size());
        }
    }

    fn fail(&mut self, Event { block, device_free, .. }: &Event) {
        self.trace.figures().recorded_failures += 1;
        if let Some((notes, stacks)) = &mut self.notes {
            let failure = Failure {
                at: self.trace.op_count(),
                size: block.size,
                site: stacks.site(block.frames, &mut notes.sites),
                device_free_bytes: self.store.number(*device_free),
                held_bytes: Some(self.held.bytes()),
                heap_events: self.held.event_count(),
                ..Failure::default()
            };
            notes.failure(failure, block.stream);
        }
    }
}
