//! The rows about graph captures: what may be done in one, beside one, and across its border.

use std::sync::Arc;

use super::Row;
use super::Rule::{Accepted, EndsCapture, Refused, Unpromised};
use super::bench::{Bench, LEGACY, PER_THREAD};
use crate::base::Result;
use crate::driver::{Await, Kind, RawStream, Work};

/// The first stream, capturing.
fn capturing(b: &Bench) -> RawStream {
    b.begin(b.first).map(|()| b.first).unwrap()
}

/// The same, with the event recorded in the capture.
fn captured(b: &Bench) -> &Bench {
    b.record(&b.event, capturing(b)).map(|()| b).unwrap()
}

/// The same, once the capture is lost.
fn failed(b: &Bench) -> RawStream {
    captured(b).synchronize(Await::Stream(b.first)).unwrap_err();
    b.first
}

/// The per-thread stream is a blocking one, so its capture shuts the legacy stream.
fn shut_legacy(b: &Bench) -> RawStream {
    b.begin(PER_THREAD).map(|()| LEGACY).unwrap()
}

fn grow_and_shrink(b: &Bench) -> Result<()> {
    let (range, handle) = (b.reserve(b.page)?, b.create(b.page, true)?);
    b.memory()?;
    b.map(range.at, &handle)?;
    b.grant(range, &[])?;
    b.unmap(range)?;
    b.release(handle)?;
    b.unreserve(range)
}

fn fence(b: &Bench, stream: RawStream) -> Result<()> {
    b.identify(stream)?;
    b.is_idle(stream)?;
    b.record(&b.event, stream)?;
    b.has_passed(&b.event)?;
    b.wait(stream, &b.event)?;
    b.synchronize(Await::Event(&b.event))?;
    b.synchronize(Await::Stream(stream))
}

fn use_a_pool(b: &Bench) -> Result<()> {
    b.free_on(b.allocate_on(b.page, b.second)?, b.second)?;
    b.synchronize(Await::Stream(b.second))?;
    b.held_by(&b.pool())?;
    b.trim_pool(&b.pool(), 0)?;
    b.destroy_pool()
}

fn beside(b: &Bench, calls: impl FnOnce(&Bench) -> Result<()>) -> Result<()> {
    capturing(b);
    calls(b)
}

pub const ROWS: &[Row] = &[
    ("capture the legacy stream", Refused, |b| b.begin(LEGACY)),
    ("in a capture: ask which it is", Accepted, |b| {
        assert!(b.capture_of(capturing(b))?.is_some());
        [b.second, LEGACY, PER_THREAD]
            .into_iter()
            .try_for_each(|other| b.capture_of(other).map(|id| assert_eq!(id, None)))
    }),
    ("in a capture: fill and copy", Accepted, |b| {
        let (from, to) = (b.usable(), b.usable().at);
        b.fill(from, capturing(b)).and_then(|()| b.submit(Work::Copy { to, from }, b.first))
    }),
    ("in a capture: give to the graph", Accepted, |b| {
        let holder = Arc::new(());
        b.give_to_graph(capturing(b), holder.clone()).map(|()| assert_eq!(Arc::strong_count(&holder), 2))
    }),
    ("give to the graph of a stream that has none", Refused, |b| b.give_to_graph(b.first, Arc::new(()))),
    ("in a capture: identify", Refused, |b| b.identify(capturing(b)).map(drop)),
    ("in a capture: query the stream", EndsCapture, |b| b.is_idle(capturing(b)).map(drop)),
    ("in a capture: synchronize the stream", EndsCapture, |b| b.synchronize(Await::Stream(capturing(b)))),
    ("in a capture: query the event", EndsCapture, |b| captured(b).has_passed(&b.event).map(drop)),
    ("in a capture: synchronize the event", EndsCapture, |b| captured(b).synchronize(Await::Event(&b.event))),
    ("in a capture: read", EndsCapture, |b| b.submit(Work::Read { to: &mut [0], from: b.usable().at }, capturing(b))),
    ("in a capture: write", EndsCapture, |b| b.submit(Work::Write { to: b.usable().at, from: &[0] }, capturing(b))),
    ("in a capture: wait for an event from outside", EndsCapture, |b| {
        b.fill(b.usable(), b.second).and(b.record(&b.event, b.second)).unwrap();
        b.wait(capturing(b), &b.event)
    }),
    ("in a capture: wait for an event that was never recorded", Unpromised, |b| b.wait(capturing(b), &b.event)),
    ("in a capture: wait for another capture", EndsCapture, |b| {
        captured(b).begin(b.second).unwrap();
        b.wait(b.second, &b.event)
    }),
    ("join a capture, work, and join its first stream again", Accepted, |b| {
        let range = b.usable();
        captured(b).wait(b.second, &b.event)?;
        assert_eq!(b.capture_of(b.second)?, b.capture_of(b.first)?);
        b.fill(range, b.second)?;
        b.record(&b.event, b.second).and_then(|()| b.wait(b.first, &b.event))
    }),
    ("end a capture that a stream has not joined again", Refused, |b| {
        let range = b.usable();
        captured(b).wait(b.second, &b.event).and(b.fill(range, b.second)).unwrap();
        b.end_captures()
    }),
    ("join a capture with the legacy stream", Unpromised, |b| captured(b).wait(LEGACY, &b.event)),
    ("record a captured event again, outside", Accepted, |b| fence(captured(b), b.second)),
    ("after a capture: query its event", Unpromised, |b| {
        captured(b).end_captures().unwrap();
        b.has_passed(&b.event).map(drop)
    }),
    ("after a capture: wait for its event", Unpromised, |b| {
        captured(b).end_captures().unwrap();
        b.wait(b.second, &b.event)
    }),
    ("after a capture: use its stream and event again", Accepted, |b| {
        captured(b).end_captures().and_then(|()| fence(b, b.first))
    }),
    ("in a lost capture: record", EndsCapture, |b| b.record(&b.event, failed(b))),
    ("in a lost capture: fill", EndsCapture, |b| b.fill(b.usable(), failed(b))),
    ("in a lost capture: wait", EndsCapture, |b| b.wait(failed(b), &b.event)),
    ("in a lost capture: identify, though it still is one, with no id", EndsCapture, |b| {
        assert_eq!(b.capture_of(failed(b)).unwrap(), Some(crate::driver::CaptureId::LOST));
        b.identify(b.first).map(drop)
    }),
    ("join a lost capture", EndsCapture, |b| {
        failed(b);
        b.wait(b.second, &b.event)
    }),
    ("beside a capture: grow and shrink", Accepted, |b| beside(b, grow_and_shrink)),
    ("beside a capture: fence another stream", Accepted, |b| beside(b, |b| fence(b, b.second))),
    ("beside a capture: fence the legacy stream", Accepted, |b| beside(b, |b| fence(b, LEGACY))),
    ("beside a capture: use a driver's pool", Accepted, |b| beside(b, use_a_pool)),
    ("beside a capture: all those, on another thread", Accepted, |b| {
        let calls = || grow_and_shrink(b).and_then(|()| fence(b, b.second)).and_then(|()| use_a_pool(b));
        beside(b, |_| std::thread::scope(|scope| scope.spawn(calls).join().unwrap()))
    }),
    ("beside a capture: create and destroy a stream and an event", Accepted, |b| {
        beside(b, |b| b.destroy_event(b.create_event()?))?;
        // SAFETY: it is new, and is not used again.
        unsafe { b.destroy_stream(b.create_stream()?) }
    }),
    ("beside a capture: fill, write and read", Accepted, |b| {
        let range = b.usable();
        beside(b, |b| b.fill(range, b.second))?;
        b.submit(Work::Write { to: range.at, from: &[1] }, b.second)?;
        b.submit(Work::Read { to: &mut [0], from: range.at }, b.second)
    }),
    ("beside a capture: allocate each kind", Accepted, |b| {
        capturing(b);
        [Kind::Device, Kind::Managed, Kind::Pinned].into_iter().try_for_each(|kind| b.allocate(kind, 4096).map(drop))
    }),
    ("beside a capture: free device memory", Unpromised, |b| {
        beside(b, |b| b.free(Kind::Device, b.allocate(Kind::Device, 4096).unwrap()))
    }),
    ("beside a capture: free pinned memory", Unpromised, |b| {
        beside(b, |b| b.free(Kind::Pinned, b.allocate(Kind::Pinned, 4096).unwrap()))
    }),
    ("beside a capture: wait as a free does", Accepted, |b| beside(b, |b| b.synchronize(Await::AsFree))),
    ("beside a capture: synchronize the device", EndsCapture, |b| beside(b, |b| b.synchronize(Await::Device))),
    ("beside a capture: record behind the device", EndsCapture, |b| beside(b, |b| b.record_device(&b.event))),
    ("beside a blocking capture: ask about the legacy stream's", Accepted, |b| {
        b.capture_of(shut_legacy(b)).map(|id| assert_eq!(id, None))
    }),
    ("beside a blocking capture: identify the legacy stream", Refused, |b| b.identify(shut_legacy(b)).map(drop)),
    ("beside a blocking capture: query the legacy stream", Refused, |b| b.is_idle(shut_legacy(b)).map(drop)),
    ("beside a blocking capture: record on the legacy stream", Refused, |b| b.record(&b.event, shut_legacy(b))),
    ("beside a blocking capture: make the legacy stream wait", Refused, |b| b.wait(shut_legacy(b), &b.event)),
    ("beside a blocking capture: synchronize the legacy stream", Refused, |b| {
        b.synchronize(Await::Stream(shut_legacy(b)))
    }),
    ("beside a blocking capture: fill on the legacy stream", Refused, |b| b.fill(b.usable(), shut_legacy(b))),
    ("beside a blocking capture: allocate on the legacy stream", Refused, |b| {
        b.allocate_on(4096, shut_legacy(b)).map(drop)
    }),
];
