//! What buffers and slices hold, on one stream.

use std::fmt::Debug;
use std::ops::Bound;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use ebbpool::sim::{Call, Outcome};
use ebbpool::{Buffer, Stream};

use crate::rig::{Kind, Rig, out_of_memory};
use crate::{ALL, ROOM, assert_all, assert_invalid};

cases!(on [sim, host, cuda]:
    slices_read_and_write_only_their_own_elements,
    fill_repeats_an_element_of_any_size,
    zeroed_clears_what_the_last_owner_left,
    bad_ranges_lengths_and_streams_are_refused_and_change_nothing,
    resize_keeps_what_fits_and_zeroes_the_rest,
    a_resize_with_no_room_changes_nothing,
    empty_buffers_and_elements_take_no_memory,
    elements_get_their_alignment,
    a_buffer_keeps_its_pool_and_its_stream,
);
cases!(on [sim]: a_failed_driver_call_loses_no_memory);

fn slices_read_and_write_only_their_own_elements(rig: &Rig) {
    let (pool, s) = (rig.pool(), &rig.stream());
    let (mut buffer, other) = (pool.from_host(&[0, 1, 2, 3, 4, 5], s).unwrap(), pool.from_host(&[7, 8], s).unwrap());
    let mut middle = buffer.slice_mut(1..=4).unwrap();
    middle.slice_mut(..1).unwrap().copy_from_host(&[-1], s).unwrap();
    middle.slice_mut(2..).unwrap().copy_from(other.slice(..).unwrap(), s).unwrap();
    assert_eq!(buffer.to_vec(s).unwrap(), [0, -1, 2, 7, 8, 5]);
    let (tail, mut found) = (buffer.slice((Bound::Excluded(2), Bound::Unbounded)).unwrap(), [0; 2]);
    tail.slice(1..).unwrap().copy_to_host(&mut found, s).unwrap();
    assert_eq!((found, tail.len()), ([8, 5], 3));
    assert_eq!(tail.address_on(s).unwrap(), buffer.address_on(s).unwrap() + 12);
}

fn fill_repeats_an_element_of_any_size(rig: &Rig) {
    fn check<T: Pod + PartialEq + Debug>(rig: &Rig, value: T, lens: &[usize]) {
        let (pool, s) = (rig.pool(), &rig.stream());
        for &len in lens {
            let mut buffer = pool.zeroed::<T>(len + 2, s).unwrap();
            buffer.slice_mut(1..=len).unwrap().fill(value, s).unwrap();
            let expected = [vec![T::zeroed()], vec![value; len], vec![T::zeroed()]].concat();
            assert!(buffer.to_vec(s).unwrap() == expected, "{len} elements of {} bytes", size_of::<T>());
        }
    }
    check(rig, 9u8, &[1, 100_000]);
    check(rig, -1i16, &[3]);
    check(rig, 1.5f32, &[1, 4096, 4097, 8192, 20_001]);
    check(rig, [1u8, 2, 3], &[5461, 5462, 5463, 12_000]);
    check(rig, std::array::from_fn::<u64, 4096, _>(|i| i as u64 / 1000), &[1, 3]);
}

fn zeroed_clears_what_the_last_owner_left(rig: &Rig) {
    let (pool, s) = (rig.pool_within(ROOM), &rig.stream());
    pool.buffer::<u8>(ALL, s).unwrap().fill(7, s).unwrap();
    assert_all(pool.zeroed(ALL, s).unwrap().to_vec(s), 0);
}

fn bad_ranges_lengths_and_streams_are_refused_and_change_nothing(rig: &Rig) {
    let (pool, s) = (rig.pool(), &rig.stream());
    let (mut buffer, short) = (pool.from_host(&[1, 2, 3], s).unwrap(), pool.zeroed::<i32>(2, s).unwrap());
    for (start, end) in [(0, 4), (4, 4), (2, 1), (usize::MAX, usize::MAX)] {
        assert_invalid(buffer.slice(start..end), "within 3 elements");
    }
    assert_invalid(buffer.slice_mut(..=usize::MAX), "within 3 elements");
    assert_invalid(buffer.copy_from_host(&[0; 4], s), "equal lengths");
    assert_invalid(buffer.copy_to_host(&mut [0; 2], s), "equal lengths");
    assert_invalid(buffer.copy_from(short.slice(..).unwrap(), s), "equal lengths");
    Rig::sim(|elsewhere| {
        let foreign = &elsewhere.stream();
        let theirs = elsewhere.pool().zeroed::<i32>(3, foreign).unwrap();
        assert_invalid(buffer.fill(0, foreign), "another device");
        assert_invalid(buffer.resize(5, foreign), "another device");
        assert_invalid(pool.buffer::<u8>(0, foreign), "another device");
        for stream in [s, foreign] {
            assert_invalid(buffer.copy_from(theirs.slice(..).unwrap(), stream), "another device");
        }
    });
    out_of_memory(pool.buffer::<u64>(usize::MAX / 8 + 2, s));
    assert_eq!(buffer.to_vec(s).unwrap(), [1, 2, 3]);
}

fn resize_keeps_what_fits_and_zeroes_the_rest(rig: &Rig) {
    let (pool, a, b) = (rig.pool(), &rig.stream(), &rig.stream());
    let mut buffer = pool.from_host(&[1u16, 2, 3], a).unwrap();
    for (expected, stream) in [(&[1, 2, 3, 0, 0][..], b), (&[1, 2], a), (&[1, 2, 0], a), (&[], b), (&[0], a)] {
        buffer.resize(expected.len(), stream).unwrap();
        assert_eq!(buffer.to_vec(b).unwrap(), expected);
        assert_eq!(pool.stats().live_bytes, 2 * expected.len() as u64);
    }
}

fn a_resize_with_no_room_changes_nothing(rig: &Rig) {
    let (pool, s) = (rig.pool_within(ROOM), &rig.stream());
    let mut buffer = pool.from_host(&[5u8; 10], s).unwrap();
    out_of_memory(buffer.resize(ALL, s));
    assert_eq!((buffer.to_vec(s).unwrap(), pool.stats().live_bytes), (vec![5; 10], 10));
}

fn empty_buffers_and_elements_take_no_memory(rig: &Rig) {
    let (pool, a, b) = (rig.pool(), &rig.stream(), &rig.stream());
    let (mut none, mut units) = (pool.from_host::<f32>(&[], a).unwrap(), pool.from_host(&[(); 3], a).unwrap());
    none.fill(1.5, b).unwrap();
    units.resize(5, b).unwrap();
    assert!(none.is_empty() && none.to_vec(a).unwrap().is_empty());
    assert_eq!(units.slice(1..).unwrap().to_vec(a).unwrap(), [(); 4]);
    assert_eq!(pool.zeroed::<[u64; 0]>(usize::MAX, a).unwrap().slice(1..).unwrap().len(), usize::MAX - 1);
    none.free().and(units.free()).unwrap();
    assert_eq!((pool.stats().allocations, pool.stats().held_bytes), (0, 0));
}

fn elements_get_their_alignment(rig: &Rig) {
    #[derive(Clone, Copy)]
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);
    // SAFETY: it is only bytes, with no padding.
    unsafe impl Zeroable for Page {}
    // SAFETY: as above.
    unsafe impl Pod for Page {}

    let (pool, s) = (rig.pool(), &rig.stream());
    let _first = pool.buffer::<u8>(1, s).unwrap();
    assert_eq!(pool.buffer::<Page>(2, s).unwrap().address_on(s).unwrap() % 4096, 0);
}

fn a_buffer_keeps_its_pool_and_its_stream(rig: &Rig) {
    let stream = rig.stream();
    let buffer: Buffer<u8> = rig.pool().from_host(&[1, 2], &stream).unwrap();
    drop(stream.try_detach().unwrap_err());
    assert_eq!(buffer.to_vec(&rig.stream()).unwrap(), [1, 2]);
}

fn a_failed_driver_call_loses_no_memory(rig: &Rig) {
    let sim = rig.simulator().unwrap();
    for (kinds, failing) in Kind::pairs().flat_map(|kinds| (0..24).map(move |n| (kinds, n))) {
        let (pool, a, b) = (rig.pool(), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let work = |other: &Stream| {
            let mut buffer = pool.zeroed::<u8>(100, &a)?;
            buffer.fill(1, other)?;
            buffer.resize(200, other)
        };
        work(&b).unwrap();
        let calls = AtomicU32::new(0);
        sim.intercept(move |call| match call != Call::DestroyEvent && calls.fetch_add(1, Relaxed) == failing {
            true => Outcome::Fail,
            false => Outcome::Proceed,
        });
        let _ = (work(&a), work(&b));
        sim.intercept(|_| Outcome::Proceed);
        assert_eq!(pool.stats().live_bytes, 0, "{kinds:?}, call {failing}");
        pool.check();
    }
}
