//! The rows about streams and events, outside captures.

use super::Row;
use super::Rule::Accepted;
use super::bench::{LEGACY, PER_THREAD};
use crate::base::Error;
use crate::driver::{Await, RawStream};

pub const ROWS: &[Row] = &[
    ("an event that was never recorded has passed", Accepted, |b| {
        assert!(b.has_passed(&b.event)?);
        b.wait(b.first, &b.event).and_then(|()| b.synchronize(Await::Event(&b.event)))
    }),
    ("record, wait and synchronize on every kind of stream", Accepted, |b| {
        [b.first, LEGACY, RawStream(1), PER_THREAD].into_iter().try_for_each(|stream| {
            b.check_stream(stream)?;
            b.is_idle(stream)?;
            b.record(&b.event, stream)?;
            b.wait(stream, &b.event)?;
            b.synchronize(Await::Stream(stream))?;
            b.has_passed(&b.event).map(|passed| assert!(passed))
        })
    }),
    ("a stream is idle after a wait for it", Accepted, |b| {
        b.fill(b.usable(), b.first)?;
        b.synchronize(Await::Stream(b.first))?;
        b.is_idle(b.first).map(|idle| assert!(idle))
    }),
    ("destroy an event that a stream waits for", Accepted, |b| {
        let event = b.create_event()?;
        b.fill(b.usable(), b.first)?;
        b.record(&event, b.first).and_then(|()| b.wait(b.second, &event)).and(b.destroy_event(event))?;
        b.synchronize(Await::Stream(b.second))
    }),
    ("an event outlives its stream, whose id is not used again", Accepted, |b| {
        let use_one = || {
            let stream = b.create_stream()?;
            let id = b.fill(b.usable(), stream).and(b.record(&b.event, stream)).and(b.identify(stream));
            // SAFETY: it was created above, and is not used again.
            unsafe { b.destroy_stream(stream) }.and(id)
        };
        assert_ne!(use_one()?, use_one()?);
        b.synchronize(Await::Event(&b.event))
    }),
    ("0 and 1 are one stream, and 2 is one for each thread", Accepted, |b| {
        assert_eq!(b.identify(LEGACY)?, b.identify(RawStream(1))?);
        assert_ne!(b.identify(LEGACY)?, b.identify(PER_THREAD)?);
        let theirs = std::thread::scope(|scope| scope.spawn(|| b.identify(PER_THREAD)).join().unwrap())?;
        b.identify(PER_THREAD).map(|ours| assert_ne!(ours, theirs))
    }),
    ("record behind the whole device, where the driver can", Accepted, |b| {
        b.fill(b.usable(), b.first)?;
        match b.record_device(&b.event) {
            Err(Error::Unavailable(_)) => Ok(()),
            recorded => recorded.and_then(|()| b.synchronize(Await::Event(&b.event))),
        }
    }),
];
