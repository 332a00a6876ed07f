//! The other tests can fail: each of these breaks a rule on purpose, and is caught.

use ebbpool::sim::{Sim, Violation};
use ebbpool::{Pool, Stream};

use crate::rig::Rig;
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]: an_overwritten_byte_is_noticed);
cases!(on [cuda]: a_fence_left_out_corrupts_the_contents);

fn an_overwritten_byte_is_noticed(rig: &Rig) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let filled = rig.filled(&pool, 5 * MIB, &stream);
    assert!(rig.is_intact(&filled, &stream));
    // SAFETY: it is the last byte of a block that is live on this stream.
    unsafe { stream.fill(filled.block.address() + 5 * MIB - 1, 1, 0) }.unwrap();
    assert!(!rig.is_intact(&filled, &stream));
}

fn a_fence_left_out_corrupts_the_contents(rig: &Rig) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let block = pool.allocate(16 * MIB, &a).unwrap();
    let stall = rig.stall(&a);
    let second = rig.fill(rig.fill(block, &a).block, &b);
    drop(stall);
    assert!(!rig.is_intact(&second, &b));
}

fn simulated() -> (Sim, Pool, [Stream; 2]) {
    let sim = Sim::new(GIB);
    let (pool, streams) = (Pool::new(&sim.device()).unwrap(), [(); 2].map(|()| Stream::new(&sim.device()).unwrap()));
    (sim, pool, streams)
}

fn touch(address: u64, stream: &Stream) -> ebbpool::Result<()> {
    // SAFETY: the stream is simulated, so no real memory is behind the address.
    unsafe { stream.fill(address, KIB, 1) }
}

#[test]
fn sim_reports_a_fence_left_out() {
    for fenced in [true, false] {
        let (sim, pool, [a, b]) = simulated();
        let address = pool.allocate(KIB, &a).unwrap().address();
        touch(address, &a).unwrap();
        if fenced {
            b.wait_for(&a).unwrap();
        }
        touch(address, &b).unwrap();
        assert_eq!(
            sim.violations(),
            Vec::from_iter((!fenced).then_some(Violation::UnorderedUse { address, len: KIB }))
        );
    }
}

#[test]
fn sim_reports_a_fence_that_came_too_early_even_if_the_work_has_run() {
    let (sim, pool, [a, b]) = simulated();
    let address = pool.allocate(KIB, &a).unwrap().address();
    b.wait_for(&a).unwrap();
    touch(address, &a).unwrap();
    sim.run();
    touch(address, &b).unwrap();
    assert_eq!(sim.violations(), [Violation::UnorderedUse { address, len: KIB }]);
}

#[test]
fn sim_reports_a_race_between_two_addresses_of_one_page() {
    let (sim, _, [a, b]) = simulated();
    let pool = Pool::builder(&sim.device()).limit(6 * MIB).build().unwrap();
    let [first, _middle, last] = [(); 3].map(|()| pool.allocate(2 * MIB, &a).unwrap());
    let address = first.address();
    [first, last].into_iter().for_each(|block| pool.free(block, &a).unwrap());
    let moved = pool.allocate(4 * MIB, &a).unwrap();
    // SAFETY: the block is live on this stream.
    unsafe { a.fill(moved.address(), moved.size(), 1) }.unwrap();
    touch(address, &b).unwrap();
    assert!(pool.stats().pages_moved > 0);
    assert_eq!(sim.violations(), [Violation::UnorderedUse { address, len: KIB }]);
}

#[test]
fn sim_reports_the_use_of_unmapped_memory() {
    let (sim, pool, [a, _]) = simulated();
    let address = pool.allocate(KIB, &a).unwrap().address();
    drop(pool);
    assert!(touch(address, &a).is_err());
    assert_eq!(sim.violations(), [Violation::UnmappedUse { address }]);
}

#[test]
fn sim_reports_memory_unmapped_under_queued_work() {
    let (sim, pool, [a, b]) = simulated();
    let block = pool.allocate(KIB, &a).unwrap();
    let address = block.address();
    touch(address, &b).unwrap();
    pool.free(block, &a).unwrap();
    drop(pool);
    assert_eq!(sim.violations(), [Violation::UnmappedInUse { address }]);
}

#[test]
fn sim_reports_a_dead_stream() {
    let (sim, pool, [a, _]) = simulated();
    let value = a.as_raw();
    drop(a);
    // SAFETY: the simulated device looks a value up, and never follows it.
    assert!(pool.allocate(KIB, &unsafe { Stream::raw(&sim.device(), value) }).is_err());
    assert_eq!(sim.violations(), [Violation::DeadStream { value }]);
}

#[test]
fn sim_reports_a_wait_that_would_never_end() {
    let (sim, _, [a, b]) = simulated();
    let _gate = sim.gate(&a).unwrap();
    b.wait_for(&a).unwrap();
    assert!(b.synchronize().is_err());
    assert_eq!(sim.violations(), [Violation::Deadlock]);
}

#[test]
#[should_panic = "not given back"]
fn a_leak_fails_its_case() {
    Rig::sim(|rig| std::mem::forget(rig.stream()));
}
