//! Memory that other devices and other libraries can use.

use ebbpool::Error;
use ebbpool::sim::{Call, Outcome, Sim};

use crate::rig::faults::{for_each_call, with_failure};
use crate::rig::{Filled, Rig, compact, relocate, span};
use crate::{GIB, KIB, MIB};

/// Whether `peer` can use every page of `blocks`.
fn reaches(rig: &Rig, peer: &Sim, blocks: &[Filled]) -> bool {
    let mut addresses = blocks.iter().flat_map(|filled| span(&filled.block).step_by(MIB as usize));
    addresses.all(|address| rig.simulator().unwrap().can_access(peer, address))
}

#[test]
fn a_peer_reaches_memory_from_before_and_after_it_was_let_in() {
    for chunked in [false, true] {
        Rig::sim(|rig| {
            let [peer, stranger] = [(); 2].map(|()| rig.simulator().unwrap().new_peer(GIB));
            let (pool, stream) = (rig.builder().legacy_ipc(chunked).build().unwrap(), rig.stream());
            let mut blocks = rig.sparse(&pool, 4, &stream);
            assert!(!reaches(rig, &peer, &blocks[..1]));
            pool.share_with(&peer.device()).unwrap();
            blocks.extend([KIB, 100 * MIB].map(|size| rig.filled(&pool, size, &stream)));
            assert!(reaches(rig, &peer, &blocks) && !reaches(rig, &stranger, &blocks[..1]));
            assert_eq!(compact(&pool).unwrap().copied_bytes > 0, !chunked);
            assert!(reaches(rig, &peer, &blocks));
            assert!(relocate(&pool, &mut blocks, u64::MAX, &stream).unwrap().moved_blocks > 0);
            assert!(reaches(rig, &peer, &blocks));
        });
    }
}

#[test]
fn a_peer_reaches_blocks_in_aliases_also_if_letting_it_in_failed_at_first() {
    for_each_call(&[Call::Grant], |rig, nth| {
        let (sim, pool, stream) = (rig.simulator().unwrap(), rig.pool_within(64 * MIB), rig.stream());
        let (peer, [freed, mut blocks]) = (sim.new_peer(GIB), rig.stripes(&pool, 8, 8 * MIB, &stream));
        rig.free_all(&pool, freed, &stream);
        blocks.push(rig.filled(&pool, 16 * MIB, &stream));
        let share = || pool.share_with(&peer.device());
        let (result, call) = with_failure(sim, nth..nth + 1, Outcome::Fail, share);
        assert_eq!(result.is_err(), call.is_some());
        result.or_else(|_| share()).unwrap();
        blocks.push(rig.filled(&pool, 16 * MIB, &stream));
        assert!(pool.stats().pages_moved == 16 && reaches(rig, &peer, &blocks));
        call
    });
}

#[test]
fn sharing_is_refused_where_it_cannot_work() {
    Rig::sim(|rig| {
        let (pool, peer) = (rig.pool(), rig.simulator().unwrap().new_peer(GIB));
        pool.share_with(&rig.device).unwrap();
        assert!(matches!(pool.share_with(&Sim::new(GIB).device()), Err(Error::Unavailable(_))));
        let over = rig.builder().upstream(pool).build().unwrap();
        assert!(matches!(over.share_with(&peer.device()), Err(Error::InvalidArgument(_))));
    });
}

#[test]
fn every_handle_is_shareable_unless_that_is_turned_off() {
    for shareable in [true, false] {
        Rig::sim(|rig| {
            let builder = if shareable { rig.builder() } else { rig.builder().shareable(false) };
            let (pool, stream) = (builder.build().unwrap(), rig.stream());
            let _live = (rig.sparse(&pool, 2, &stream), pool.allocate(KIB, &stream).unwrap());
            compact(&pool).unwrap();
            let usage = rig.simulator().unwrap().usage();
            assert_eq!((usage.handles, usage.shareable_handles), (3, if shareable { 3 } else { 0 }));
        });
    }
}
