//! The simulated device notices what the other cases rely on it to.

use ebbpool::sim::{Sim, Violation};
use ebbpool::{After, Pool, Resource, Stream, source};

use crate::{GIB, MIB};

/// A device, a pool on it, a stream that the pool does not know, and the owner of that.
fn set_up() -> (Sim, Pool, Stream, Stream) {
    let sim = Sim::new(GIB);
    let (pool, owner) = (Pool::new(&sim.device()).unwrap(), Stream::new(&sim.device()).unwrap());
    // SAFETY: the cases keep the owner.
    let raw = unsafe { Stream::raw(&sim.device(), owner.as_raw()) };
    (sim, pool, raw, owner)
}

fn fill(stream: &Stream, address: u64, byte: u8) {
    // SAFETY: simulated memory cannot be corrupted.
    unsafe { stream.fill(address, 8, byte) }.unwrap();
}

#[test]
fn what_ends_a_real_capture_ends_a_simulated_one() {
    let endings: [fn(&Pool, &Stream, &Stream); 6] = [
        |_, capturing, _| drop(capturing.synchronize()),
        |_, capturing, other| drop(capturing.wait_for(other)),
        |pool, _, other| drop(pool.free_after(pool.allocate(MIB, other).unwrap(), other, After::Device)),
        // SAFETY: nothing else uses the pool.
        |pool, _, _| drop(unsafe { pool.compact() }),
        |pool, _, other| {
            let source = source::Cuda::new(pool.device()).unwrap();
            drop(source.free(source.allocate(MIB, other).unwrap(), other));
        },
        |pool, capturing, other| {
            other.wait_for(capturing).unwrap();
            fill(other, pool.allocate(MIB, capturing).unwrap().address(), 1);
        },
    ];
    for (index, ending) in endings.into_iter().enumerate() {
        let (sim, pool, stream, _owner) = set_up();
        let other = Stream::new(&sim.device()).unwrap();
        sim.begin_capture(&stream).unwrap();
        ending(&pool, &stream, &other);
        assert!(sim.end_capture(&stream).is_err(), "{index}");
        assert!(matches!(sim.violations()[0], Violation::CaptureEnded { .. }), "{index}");
    }
}

#[test]
fn a_lazy_fence_ends_a_capture_that_was_not_announced() {
    let (sim, pool, stream, owner) = set_up();
    pool.free(pool.allocate(4 * MIB, &owner).unwrap(), &owner).unwrap();
    sim.begin_capture(&stream).unwrap();
    pool.try_trim(0).unwrap();
    assert_eq!(sim.violations(), [Violation::CaptureEnded { why: "the host asks about a capturing stream" }]);
}

#[test]
fn captured_work_runs_at_a_launch_on_what_is_mapped_then() {
    let (sim, pool, stream, _owner) = set_up();
    let block = pool.allocate(4 * MIB, &stream).unwrap();
    let (address, mut found) = (block.address(), [0]);
    sim.begin_capture(&stream).unwrap();
    fill(&stream, address, 2);
    let graph = sim.end_capture(&stream).unwrap();
    let mut read = || {
        // SAFETY: the block is live.
        unsafe { stream.read(address, &mut found) }.unwrap();
        found[0]
    };
    assert_ne!(read(), 2);
    graph.launch(&stream).unwrap();
    assert_eq!(read(), 2);
    pool.free(block, &stream).unwrap();
    pool.trim(0).unwrap();
    assert!(graph.launch(&stream).is_err());
    assert_eq!(sim.violations(), [Violation::UnmappedUse { address }]);
}

#[test]
fn the_branches_of_a_graph_are_not_ordered() {
    let (sim, pool, stream, _owner) = set_up();
    let (address, other) = (pool.allocate(MIB, &stream).unwrap().address(), Stream::new(&sim.device()).unwrap());
    sim.begin_capture(&stream).unwrap();
    other.wait_for(&stream).unwrap();
    fill(&stream, address, 1);
    fill(&other, address, 2);
    stream.wait_for(&other).unwrap();
    sim.end_capture(&stream).unwrap().launch(&stream).unwrap();
    assert_eq!(sim.violations(), [Violation::UnorderedUse { address, len: 8 }]);
}
