//! The rows about addresses, handles, mappings and whole allocations.

use super::Row;
use super::Rule::{Accepted, Full, Refused, Stricter, Unpromised};
use super::bench::Bench;
use crate::base::{Range, Result};
use crate::driver::{Await, Kind, Work};

/// The address at which two reservations meet.
fn border(b: &Bench) -> u64 {
    let all: Vec<_> = (0..16).map(|_| b.reserve(256 * b.page).unwrap()).collect();
    all.iter().find(|low| all.iter().any(|high| high.at == low.end)).expect("two reservations touch").end
}

fn too_much(b: &Bench) -> u64 {
    (2 * b.device.capacity()).next_multiple_of(b.page)
}

/// Fills `to`, and expects those bytes at `from`.
fn round_trip(b: &Bench, to: Range, from: u64) -> Result<()> {
    let mut found = vec![0; to.len() as usize];
    b.fill(to, b.first)?;
    b.submit(Work::Read { to: &mut found, from }, b.first)?;
    assert!(found.iter().all(|&byte| byte == 7), "the bytes differ");
    Ok(())
}

pub const ROWS: &[Row] = &[
    ("reserve nothing", Refused, |b| b.reserve(0).map(drop)),
    ("reserve 1,000 bytes", Refused, |b| b.reserve(1000).map(drop)),
    ("reserve a page and a half", Unpromised, |b| b.reserve(b.page / 2 * 3).map(drop)),
    ("reserve more than the device has", Accepted, |b| {
        b.reserve(too_much(b)).map(|got| assert_eq!(got.at % b.page, 0))
    }),
    ("reserve more than there are addresses", Refused, |b| b.reserve(1 << 60).map(drop)),
    ("unreserve", Accepted, |b| b.unreserve(b.pages(b.mapped(&[]), 0, 8))),
    ("unreserve the start of a reservation", Refused, |b| b.unreserve(b.pages(b.mapped(&[]), 0, 4))),
    ("unreserve the end of a reservation", Refused, |b| b.unreserve(b.pages(b.mapped(&[]), 4, 4))),
    ("unreserve two reservations as one", Refused, |b| b.unreserve(b.pages(border(b) - 256 * b.page, 0, 512))),
    ("unreserve with a mapping left", Unpromised, |b| b.unreserve(b.pages(b.mapped(&[(1, 1)]), 0, 8))),
    ("create nothing", Refused, |b| b.create(0, false).map(drop)),
    ("create half a page", Refused, |b| b.create(b.page / 2, false).map(drop)),
    ("create a page and a half, shareable", Refused, |b| b.create(b.page / 2 * 3, true).map(drop)),
    ("create more than the device has", Full, |b| b.create(too_much(b), false).map(drop)),
    ("create more than the device has, shareable", Full, |b| b.create(too_much(b), true).map(drop)),
    ("use a shareable handle of three pages", Accepted, |b| {
        let range = b.pages(b.mapped(&[]), 1, 3);
        b.map(range.at, &*b.create(range.len(), true)?)?;
        b.grant(range, &[]).and_then(|()| round_trip(b, range, range.at))
    }),
    ("release a handle that was never mapped", Accepted, |b| b.release(b.handle(1))),
    ("release a mapped handle", Stricter, |b| {
        let handle = b.handle(1);
        b.map(b.mapped(&[]), &handle).unwrap();
        b.release(handle)
    }),
    ("map off a page boundary", Refused, |b| b.map(b.mapped(&[]) + b.page / 2, &b.handle(1))),
    ("map over a mapping", Refused, |b| b.map(b.mapped(&[(0, 1)]), &b.handle(1))),
    ("map over the start of a mapping", Refused, |b| b.map(b.mapped(&[(1, 2)]), &b.handle(2))),
    ("map over the end of a mapping", Refused, |b| b.map(b.mapped(&[(0, 2)]) + b.page, &b.handle(2))),
    ("map around a mapping", Refused, |b| b.map(b.mapped(&[(1, 1)]), &b.handle(3))),
    ("map between two mappings", Accepted, |b| b.map(b.mapped(&[(0, 1), (2, 1)]) + b.page, &b.handle(1))),
    ("map up to the end of a reservation", Accepted, |b| b.map(b.mapped(&[]) + 6 * b.page, &b.handle(2))),
    ("map past the end of a reservation", Unpromised, |b| b.map(b.mapped(&[]) + 7 * b.page, &b.handle(2))),
    ("map across two reservations", Unpromised, |b| b.map(border(b) - b.page, &b.handle(2))),
    ("map where nothing is reserved", Refused, |b| {
        let (handle, at) = (b.handle(1), b.mapped(&[]));
        b.unreserve(b.pages(at, 0, 8)).unwrap();
        b.map(at, &handle)
    }),
    ("map a handle twice, and see the same bytes", Accepted, |b| {
        let (handle, [home, view]) = (b.handle(1), [(); 2].map(|()| b.pages(b.mapped(&[]), 0, 1)));
        [home, view].into_iter().try_for_each(|range| b.map(range.at, &handle).and_then(|()| b.grant(range, &[])))?;
        round_trip(b, home, view.at)
    }),
    ("map again where a mapping was", Accepted, |b| {
        let at = b.mapped(&[(0, 2)]);
        b.unmap(b.pages(at, 0, 2)).and_then(|()| b.map(at + b.page, &b.handle(2)))
    }),
    ("grant two mappings at once, and work across them", Accepted, |b| {
        let range = b.pages(b.mapped(&[(0, 1), (1, 2)]), 0, 3);
        b.grant(range, &[]).and_then(|()| round_trip(b, range, range.at))
    }),
    ("grant twice, naming the device as its own peer", Accepted, |b| b.grant(b.usable(), &[b.as_peer()])),
    ("grant no bytes", Unpromised, |b| b.grant(b.pages(b.mapped(&[(0, 1)]), 0, 0), &[])),
    ("grant unmapped addresses", Refused, |b| b.grant(b.pages(b.mapped(&[]), 0, 1), &[])),
    ("grant past the end of a mapping", Refused, |b| b.grant(b.pages(b.mapped(&[(0, 1)]), 0, 2), &[])),
    ("grant across a hole", Unpromised, |b| b.grant(b.pages(b.mapped(&[(0, 1), (2, 1)]), 0, 3), &[])),
    ("grant the start of a mapping", Unpromised, |b| b.grant(b.pages(b.mapped(&[(0, 2)]), 0, 1), &[])),
    ("grant the end of a mapping", Unpromised, |b| b.grant(b.pages(b.mapped(&[(0, 2)]), 1, 1), &[])),
    ("grant across two reservations", Unpromised, |b| {
        let at = border(b) - b.page;
        [at, at + b.page].into_iter().for_each(|at| b.map(at, &b.handle(1)).unwrap());
        b.grant(b.pages(at, 0, 2), &[])
    }),
    ("unmap one of two mappings that were granted together", Accepted, |b| {
        let at = b.mapped(&[(0, 1), (1, 1)]);
        b.grant(b.pages(at, 0, 2), &[])?;
        b.unmap(b.pages(at, 0, 1)).and_then(|()| round_trip(b, b.pages(at, 1, 1), at + b.page))
    }),
    ("unmap the start of a mapping", Refused, |b| b.unmap(b.pages(b.mapped(&[(0, 2)]), 0, 1))),
    ("unmap the end of a mapping", Refused, |b| b.unmap(b.pages(b.mapped(&[(0, 2)]), 1, 1))),
    ("unmap no bytes", Unpromised, |b| b.unmap(b.pages(b.mapped(&[(0, 1)]), 0, 0))),
    ("unmap unmapped addresses", Unpromised, |b| b.unmap(b.pages(b.mapped(&[]), 0, 1))),
    ("unmap past the end of a mapping", Unpromised, |b| b.unmap(b.pages(b.mapped(&[(0, 1)]), 0, 2))),
    ("unmap two mappings at once", Stricter, |b| b.unmap(b.pages(b.mapped(&[(0, 1), (1, 1)]), 0, 2))),
    ("allocate, use and free each kind", Accepted, |b| {
        [Kind::Device, Kind::Managed, Kind::Pinned, Kind::System].into_iter().try_for_each(|kind| {
            let range = b.allocate(kind, 1000)?;
            assert_eq!(range.at % 256, 0);
            round_trip(b, range, range.at).and_then(|()| b.free(kind, range))
        })
    }),
    ("allocate no device memory", Refused, |b| b.allocate(Kind::Device, 0).map(drop)),
    ("allocate no managed memory", Unpromised, |b| b.allocate(Kind::Managed, 0).map(drop)),
    ("allocate no pinned memory", Unpromised, |b| b.allocate(Kind::Pinned, 0).map(drop)),
    ("allocate more than the device has", Full, |b| b.allocate(Kind::Device, too_much(b)).map(drop)),
    ("pin more than the host has", Full, |b| b.allocate(Kind::Pinned, 1 << 50).map(drop)),
    ("free from the middle of an allocation", Refused, |b| {
        b.free(Kind::Device, Range::new(b.allocate(Kind::Device, 4096).unwrap().at + 1024, 3072))
    }),
    ("free device memory as pinned", Refused, |b| b.free(Kind::Pinned, b.allocate(Kind::Device, 4096).unwrap())),
    ("prefetch managed memory, where the device can", Accepted, |b| {
        let range = b.allocate(Kind::Managed, 4096)?;
        if b.can_prefetch(range.at) { b.prefetch(range, b.first) } else { Ok(()) }
    }),
    ("prefetch device memory", Refused, |b| b.prefetch(b.allocate(Kind::Device, 4096).unwrap(), b.first)),
    ("trim a driver's pool after a wait for its free", Accepted, |b| {
        let range = b.allocate_on(b.page, b.first)?;
        assert!(b.held_by(&b.pool())? >= b.page);
        b.free_on(range, b.first)?;
        b.record(&b.event, b.first)?;
        b.synchronize(Await::Event(&b.event))?;
        b.trim_pool(&b.pool(), 0)?;
        assert_eq!(b.held_by(&b.pool())?, 0);
        b.destroy_pool()
    }),
    ("allocate nothing from a driver's pool", Unpromised, |b| b.allocate_on(0, b.first).map(drop)),
    ("allocate a petabyte from a driver's pool", Full, |b| b.allocate_on(1 << 50, b.first).map(drop)),
    ("destroy a driver's pool that has a live allocation", Stricter, |b| {
        b.allocate_on(4096, b.first).unwrap();
        b.destroy_pool()
    }),
];
