//! Shared references and exports.

use std::thread;

use crate::rig::{Kind, Rig};
use crate::{ALL, ROOM, assert_all, assert_invalid};

cases!(on [sim, host, cuda]:
    memory_returns_once_with_the_last_of_a_buffer_a_view_and_an_export,
    only_the_last_reference_becomes_a_buffer_again,
    threads_read_on_their_own_streams_and_one_of_them_frees,
    uses_and_the_free_wait_for_what_an_importer_queues_later,
    a_write_waits_for_a_reader_that_was_overtaken_while_shared,
);

fn memory_returns_once_with_the_last_of_a_buffer_a_view_and_an_export(rig: &Rig) {
    let (pool, s, theirs) = (rig.pool(), &rig.stream(), &rig.stream());
    let all = pool.from_host(&[1u8, 2, 3, 4], s).unwrap().into_shared();
    let (view, export) = (all.view(1..).unwrap().view(1..).unwrap(), all.clone());
    assert!(!view.is_exported());
    let address = export.export(Some(theirs)).unwrap();
    assert!(view.is_exported() && view.address() == address + 2 && view.whole().len() == 4);
    assert_invalid(view.view(..3), "within 2 elements");
    assert!(!all.free().unwrap());
    let _other = pool.zeroed::<u8>(4, s).unwrap();
    assert_eq!(view.to_vec(s).unwrap(), [3, 4]);
    assert!(!view.free().unwrap());
    let mut found = [0; 4];
    // SAFETY: the export is live, and its stream was made ready.
    unsafe { theirs.read(address, &mut found) }.unwrap();
    assert_eq!((found, pool.stats().frees), ([1, 2, 3, 4], 0));
    assert!(export.free().unwrap());
    assert_eq!((pool.stats().frees, pool.stats().live_bytes), (1, 4));
}

fn only_the_last_reference_becomes_a_buffer_again(rig: &Rig) {
    let s = &rig.stream();
    let all = rig.pool().from_host(&[1, 2, 3], s).unwrap().into_shared();
    let view = all.view(2..).unwrap().try_into_buffer().unwrap_err();
    assert_eq!(view.to_vec(s).unwrap(), [3]);
    drop(all);
    assert_eq!(view.try_into_buffer().unwrap().to_vec(s).unwrap(), [1, 2, 3]);
}

fn threads_read_on_their_own_streams_and_one_of_them_frees(rig: &Rig) {
    let (pool, others, home) = (rig.pool_within(ROOM), &rig.pool(), &rig.stream());
    let references = vec![pool.zeroed::<u8>(ALL, home).unwrap().into_shared(); 24];
    let read = |(i, reference): (usize, ebbpool::SharedBuffer<u8>)| {
        move || {
            let stream = rig.stream_of([Kind::Owned, Kind::EveryFree, Kind::Raw][i % 3]);
            let mut copy = others.buffer(64, &stream).unwrap();
            rig.delay(&stream);
            copy.copy_from(reference.slice(..64).unwrap(), &stream).unwrap();
            (copy, reference.free().unwrap())
        }
    };
    let results: Vec<_> = thread::scope(|threads| {
        let running: Vec<_> = references.into_iter().enumerate().map(|each| threads.spawn(read(each))).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    pool.buffer::<u8>(ALL, home).unwrap().fill(1, home).unwrap();
    assert_eq!(results.iter().filter(|(_, was_last)| *was_last).count(), 1);
    results.iter().for_each(|(copy, _)| assert_all(copy.to_vec(home), 0));
}

fn uses_and_the_free_wait_for_what_an_importer_queues_later(rig: &Rig) {
    for (kind, names_stream) in Kind::ALL.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        let (pool, s, theirs) = (rig.pool_within(ROOM), &rig.stream(), rig.stream_of(kind));
        let shared = pool.zeroed::<u8>(ALL, s).unwrap().into_shared();
        if !names_stream {
            theirs.wait_for(s).unwrap();
        }
        let address = shared.export(names_stream.then_some(&theirs)).unwrap();
        let write = |byte| {
            rig.delay(&theirs);
            // SAFETY: the export is live, and our reads of it are over.
            unsafe { theirs.fill(address, ROOM, byte) }.unwrap();
        };
        for byte in [1, 2] {
            write(byte);
            assert_all(shared.to_vec(s), byte);
        }
        write(3);
        drop(shared);
        let next = pool.zeroed(ALL, s).unwrap();
        theirs.synchronize().unwrap();
        assert_all(next.to_vec(s), 0);
    }
}

/// These are the steps of `copy_from` on one thread, with another thread's call between them.
fn a_write_waits_for_a_reader_that_was_overtaken_while_shared(rig: &Rig) {
    let (pool, home, reader) = (rig.pool(), &rig.stream(), &rig.stream());
    let (shared, mut copy) = (pool.zeroed::<u8>(8, home).unwrap().into_shared(), pool.buffer(8, reader).unwrap());
    let (from, to) = (shared.address_on(reader).unwrap(), copy.address_mut_on(reader).unwrap());
    shared.address_mut_on(home).unwrap();
    rig.delay(reader);
    // SAFETY: both are live and ready for this stream, and nothing has written since.
    unsafe { reader.copy(to, from, 8) }.unwrap();
    shared.try_into_buffer().unwrap().fill(1, home).unwrap();
    assert_all(copy.to_vec(reader), 0);
}
