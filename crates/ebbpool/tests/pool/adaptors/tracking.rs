//! `Tracking`.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ebbpool::adaptor::Tracking;
use ebbpool::{Block, Error, Pool, Resource, Result, Stream};

use super::Probe;
use crate::KIB;
use crate::rig::Rig;

cases!(on [sim]:
    live_blocks_are_listed_oldest_first_and_reported_as_leaks,
    a_backtrace_names_the_caller_only_when_asked_for,
    a_bad_free_is_refused_with_its_cause_and_frees_nothing,
    a_stale_block_cannot_free_the_next_one_at_its_address,
    a_failed_free_keeps_the_block_its_label_and_its_place,
    an_address_reused_during_its_free_stays_tracked,
    blocks_stay_tracked_across_a_relocation_however_it_ends,
    a_relocation_with_a_foreign_block_does_not_start,
);

fn raw(address: u64, size: u64) -> Block {
    // SAFETY: no case here uses the memory of any block.
    unsafe { Block::from_raw(address, size) }
}

fn listed(tracked: &Tracking<impl Resource>) -> Vec<(u64, u64, String)> {
    let live = tracked.live_blocks().into_iter();
    live.map(|block| (block.address, block.size, block.label.as_deref().unwrap_or("").into())).collect()
}

#[track_caller]
fn assert_refused(tracked: &dyn Resource, block: Block, stream: &Stream, cause: &str) {
    let failed = tracked.free(block, stream).unwrap_err();
    assert!(matches!(failed.error(), Error::InvalidArgument(why) if why.contains(cause)), "{failed}");
}

fn live_blocks_are_listed_oldest_first_and_reported_as_leaks(rig: &Rig) {
    let (tracked, a, b) = (Tracking::new(rig.pool()).unwrap(), rig.stream(), rig.stream());
    let [first, second, empty] = [KIB, 2 * KIB, 0].map(|size| tracked.allocate(size, &a).unwrap());
    tracked.free(first, &a).unwrap();
    let [third, fourth] = [&a, &b].map(|stream| tracked.allocate(512, stream).unwrap());
    tracked.label(&second, "two\nlines").unwrap();
    tracked.label(&empty, "nothing").unwrap();

    let live: Vec<_> = tracked.live_blocks().iter().map(|block| (block.address, block.stream)).collect();
    assert_eq!(live, [(second.address(), a.as_raw()), (third.address(), a.as_raw()), (fourth.address(), b.as_raw())]);
    let report = tracked.leak_report().unwrap();
    let line = format!("  2048 bytes at {:#x}, from stream {:#x}, labelled \"two\\nlines\"", live[0].0, live[0].1);
    assert_eq!(report.lines().take(2).collect::<Vec<_>>(), ["3.00 KiB in 3 blocks not freed:", &line]);

    [second, third, fourth].into_iter().for_each(|block| tracked.free(block, &a).unwrap());
    assert_eq!(tracked.leak_report(), None);
}

#[inline(never)]
fn a_backtrace_names_the_caller_only_when_asked_for(rig: &Rig) {
    for on in [false, true] {
        let tracked = Tracking::new(rig.pool()).unwrap().with_backtraces(on);
        let _leak = tracked.allocate(KIB, &rig.stream()).unwrap();
        assert_eq!(tracked.leak_report().unwrap().contains("a_backtrace_names_the_caller"), on);
    }
}

fn a_bad_free_is_refused_with_its_cause_and_frees_nothing(rig: &Rig) {
    let (tracked, stream) = (Tracking::new(rig.pool()).unwrap(), rig.stream());
    let [live, freed] = [KIB, KIB].map(|size| tracked.allocate(size, &stream).unwrap());
    tracked.label(&live, "weights").unwrap();
    tracked.free(raw(freed.address(), KIB), &stream).unwrap();
    let untracked = tracked.upstream().allocate(8 * KIB, &stream).unwrap();
    assert!(tracked.label(&freed, "gone").is_err());
    for (block, cause) in [
        (raw(live.address(), KIB - 1), "wrong size: the live block is 1024 bytes"),
        (raw(live.address(), 0), "weights"),
        (raw(live.address() + 256, KIB), "points inside"),
        (raw(freed.address(), KIB), "double free"),
        (freed, "double free"),
        (raw(0x1000, KIB), "not allocated here"),
        (raw(0, KIB), "not allocated here"),
        (untracked, "another pool or resource"),
    ] {
        assert_refused(&tracked, block, &stream, cause);
    }
    assert_eq!(listed(&tracked), [(live.address(), KIB, "weights".into())]);
    assert_eq!(tracked.upstream().stats().live_bytes, 9 * KIB);
    assert_refused(tracked.upstream(), live, &stream, "another pool or resource");
}

fn a_stale_block_cannot_free_the_next_one_at_its_address(rig: &Rig) {
    let (tracked, stream) = (Tracking::new(rig.pool()).unwrap(), rig.stream());
    let stale = tracked.allocate(KIB, &stream).unwrap();
    tracked.free(raw(stale.address(), KIB), &stream).unwrap();
    let next = tracked.allocate(KIB, &stream).unwrap();
    assert_eq!(next.address(), stale.address());
    assert_refused(&tracked, stale, &stream, "double free");
    tracked.free(next, &stream).unwrap();
}

fn a_failed_free_keeps_the_block_its_label_and_its_place(rig: &Rig) {
    let (tracked, stream) = (Tracking::new(Probe::new(rig)).unwrap(), rig.stream());
    let [first, _second] = [100, 200].map(|size| tracked.allocate(size, &stream).unwrap());
    tracked.label(&first, "first").unwrap();
    let before = listed(&tracked);
    let _first = tracked.upstream().refused_free(&tracked, first, &stream);
    assert_eq!(listed(&tracked), before);
}

fn an_address_reused_during_its_free_stays_tracked(rig: &Rig) {
    let (tracked, stream) = (Arc::new(Tracking::new(Probe::new(rig)).unwrap()), rig.stream());
    let (same, same_stream) = (tracked.clone(), stream.clone());
    tracked.upstream().during_next_free(move || drop(same.allocate(200, &same_stream).unwrap()));
    let first = tracked.allocate(100, &stream).unwrap();
    let address = first.address();
    tracked.free(first, &stream).unwrap();
    assert_eq!(listed(&tracked), [(address, 200, String::new())]);
}

/// Moves the first block elsewhere, and the second to where the first was.
fn shift(pool: &Pool, blocks: &mut [Block], stream: &Stream) {
    for block in &mut blocks[..2] {
        pool.free(mem::replace(block, pool.allocate(KIB, stream).unwrap()), stream).unwrap();
    }
}

fn blocks_stay_tracked_across_a_relocation_however_it_ends(rig: &Rig) {
    let endings: [fn() -> Result<()>; 3] =
        [|| Ok(()), || Err(Error::Unavailable("no".into())), || panic!("on purpose")];
    for (ending, expected) in endings.into_iter().zip([Some(true), Some(false), None]) {
        let (tracked, stream) = (Tracking::new(rig.pool()).unwrap(), rig.stream());
        let mut blocks = [KIB, KIB, KIB, 0].map(|size| tracked.allocate(size, &stream).unwrap());
        blocks.iter().zip(["a", "b", "c"]).for_each(|(block, label)| tracked.label(block, label).unwrap());
        let old = blocks.each_ref().map(Block::address);
        let relocate = |real: &mut [Block]| {
            shift(tracked.upstream(), real, &stream);
            assert_eq!(tracked.leak_report(), None);
            ending()
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| tracked.relocating(&mut blocks, relocate)));
        assert_eq!(outcome.ok().map(|result| result.is_ok()), expected);

        let new = blocks.each_ref().map(Block::address);
        assert_eq!(new[1..], [old[0], old[2], 0]);
        assert_eq!(listed(&tracked), [(new[0], KIB, "a".into()), (new[1], KIB, "b".into()), (new[2], KIB, "c".into())]);
        blocks.into_iter().for_each(|block| tracked.free(block, &stream).unwrap());
        assert_eq!(tracked.upstream().stats().live_bytes, 0);
    }
}

fn a_relocation_with_a_foreign_block_does_not_start(rig: &Rig) {
    let (tracked, stream) = (Tracking::new(rig.pool()).unwrap(), rig.stream());
    let mut ours = tracked.allocate(KIB, &stream).unwrap();
    let mut foreign = tracked.upstream().allocate(KIB, &stream).unwrap();
    let result: Result<()> = tracked.relocating([&mut ours, &mut foreign], |_| panic!("it started"));
    assert!(matches!(result, Err(Error::InvalidArgument(_))));
    tracked.free(ours, &stream).unwrap();
    tracked.upstream().free(foreign, &stream).unwrap();
}
