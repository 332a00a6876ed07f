//! Spilling: a request that would fail gets host pages for what the device lacks.

use ebbpool::internal::Reuse;
use ebbpool::sim::Call;
use ebbpool::{After, Pool, Resource, Selection};

use crate::rig::faults::{WAYS_TO_FAIL, for_each_call, with_failure};
use crate::rig::{Rig, out_of_memory, resume, suspend};
use crate::{KIB, MIB};

cases!(on [sim, host, cuda]:
    only_the_shortfall_is_spilled_and_no_more_than_allowed,
    spilled_memory_is_used_last_and_comes_to_the_device_when_there_is_room,
    a_client_spills_and_suspends_within_its_own_limit,
);

fn pool(rig: &Rig) -> Pool {
    rig.builder().limit(32 * MIB).spill(16 * MIB).build().unwrap()
}

fn places(pool: &Pool) -> [u64; 2] {
    pool.check();
    [pool.stats().held_bytes / MIB, pool.stats().spilled_bytes / MIB]
}

fn only_the_shortfall_is_spilled_and_no_more_than_allowed(rig: &Rig) {
    let (pool, stream) = (pool(rig), rig.stream());
    let [freed, mut kept] = rig.stripes(&pool, 4, 6 * MIB, &stream);
    rig.free_all(&pool, freed, &stream);
    let mixed = rig.filled(&pool, 30 * MIB, &stream);
    assert_eq!((places(&pool), pool.stats().failed_allocations), ([32, 10], 0));
    let message = out_of_memory(pool.allocate(7 * MIB, &stream)).to_string();
    assert!(message.contains("may spill 16"), "{message}");
    kept.extend([3 * MIB, 3 * MIB].map(|size| rig.filled(&pool, size, &stream)));
    assert_eq!((places(&pool), pool.stats().peak_live_bytes), ([32, 16], 48 * MIB));
    assert!(rig.is_intact(&mixed, &stream) && rig.all_intact(&kept, &stream));

    rig.free_all(&pool, [mixed], &stream);
    pool.trim(u64::MAX).unwrap();
    assert_eq!((places(&pool), pool.stats().peak_spilled_bytes), ([32, 6], 16 * MIB));
}

fn spilled_memory_is_used_last_and_comes_to_the_device_when_there_is_room(rig: &Rig) {
    let (pool, stream) = (pool(rig), rig.stream());
    let [most, rest] = [30 * MIB, 2 * MIB].map(|size| rig.filled(&pool, size, &stream));
    let mut kept = Vec::from([KIB, KIB, 5 * MIB].map(|size| rig.filled(&pool, size, &stream)));
    assert_eq!((places(&pool), resume(&pool, &Selection::all()).unwrap().spilled_bytes), ([32, 6], 6 * MIB));

    let freed = rig.free_busy(&pool, rest.block, &stream);
    let next = rig.filled(&pool, KIB, &stream);
    assert!(freed.contains(&next.block.address()));
    rig.free_all(&pool, [next], &stream);
    assert_eq!(resume(&pool, &Selection::all()).unwrap().spilled_bytes, 4 * MIB);

    // A resume must not need room for what never had any.
    kept.push(most);
    assert_eq!((suspend(&pool, &Selection::all()).unwrap().copied_bytes, places(&pool)), (32 * MIB, [0, 4]));
    resume(&pool, &Selection::all()).unwrap();
    rig.free_all(&pool, kept.pop(), &stream);
    assert_eq!((resume(&pool, &Selection::all()).unwrap().spilled_bytes, places(&pool)), (0, [6, 0]));
    assert!(rig.all_intact(&kept, &stream));
}

fn a_client_spills_and_suspends_within_its_own_limit(rig: &Rig) {
    let (pool, raw) = (pool(rig), rig.stream());
    let client = pool.client(Reuse::OnStream).unwrap();
    // SAFETY: the stream outlives it.
    let stream = unsafe { client.attach(raw.as_raw()) }.unwrap();
    let allocate = |size| client.allocate(size, 1, &stream, None).map(|block| rig.fill(block, &raw));
    client.set_limit(Some(42 * MIB)).unwrap();
    let [first, spilled] = [32 * MIB, 8 * MIB].map(|size| allocate(size).unwrap());
    out_of_memory(allocate(4 * MIB).map(drop));
    client.free(spilled.block, After::Streams(&[])).unwrap();
    pool.trim(u64::MAX).unwrap();
    assert_eq!(places(&pool), [32, 0]);

    suspend(&pool, &Selection::all()).unwrap();
    assert!(rig.is_intact(&first, &raw));
    client.free(first.block, After::Streams(&[])).unwrap();
    let next = allocate(8 * MIB).unwrap();
    assert_eq!((client.trim().unwrap().held_bytes, pool.stats().suspended_bytes), (8 * MIB, 0));
    assert!(rig.is_intact(&next, &raw));
}

#[test]
fn collectors_come_first_and_a_free_page_goes_unasked() {
    Rig::sim(|rig| {
        let (pool, stream) = (pool(rig), rig.stream());
        let cache = std::sync::Mutex::new(Some(pool.buffer::<u8>(30 << 20, &stream).unwrap()));
        let hook = pool.on_out_of_memory(move |_| drop(cache.lock().unwrap().take())).unwrap();
        let _kept = rig.filled(&pool, 32 * MIB, &stream);
        assert!(pool.stats().peak_spilled_bytes == 0 && pool.remove_hook(hook));

        rig.free_all(&pool, [rig.filled(&pool, 8 * MIB, &stream)], &stream);
        assert_eq!(places(&pool), [32, 8]);
        rig.finish_work();
        rig.advance(0.02);
        assert_eq!((places(&pool), rig.simulator().unwrap().usage().host_bytes), ([32, 0], 0));
    });
}

#[test]
fn a_capture_spills_and_a_full_host_is_named() {
    Rig::sim(|rig| {
        let (pool, stream, sim) = (pool(rig), rig.stream(), rig.simulator().unwrap());
        let (graph_pool, announcement) = (pool.graph_pool().unwrap(), rig.device.announce_capture().unwrap());
        sim.begin_capture(&stream).unwrap();
        let output = rig.filled(&graph_pool, 40 * MIB, &stream);
        let graph = sim.end_capture(&stream).unwrap();
        drop(announcement);
        graph.launch(&stream).unwrap();
        assert!(places(&pool) == [32, 8] && rig.is_intact(&output, &stream));

        sim.set_host_memory(32 * MIB);
        assert_eq!(out_of_memory(pool.allocate(MIB, &stream)).host_free_bytes, Some(24 * MIB));
        graph_pool.free(output.block, &stream).unwrap();
    });
}

#[test]
fn every_call_of_a_spill_and_of_its_release_may_fail() {
    for (count, outcome) in WAYS_TO_FAIL {
        for_each_call(&[Call::Create, Call::Map, Call::Grant, Call::Unmap, Call::Release], |rig, nth| {
            let (pool, stream) = (rig.builder().limit(8 * MIB).spill(4 * MIB).build().unwrap(), rig.stream());
            let [freed, kept] = rig.stripes(&pool, 3, 2 * MIB, &stream);
            rig.free_all(&pool, freed, &stream);
            let (left, failed) = with_failure(rig.simulator().unwrap(), nth..nth + count, outcome, || {
                let block = pool.allocate(10 * MIB, &stream).ok()?;
                pool.free(block, &stream).err().map(|failed| failed.into_block())
            });
            left.map(|block| rig.free_busy(&pool, block, &stream));
            pool.trim(u64::MAX).unwrap();
            assert_eq!((places(&pool)[1], rig.simulator().unwrap().usage().host_bytes), (0, 0));
            assert!(rig.is_intact(&rig.filled(&pool, 10 * MIB, &stream), &stream) && rig.all_intact(&kept, &stream));
            failed
        });
    }
}
