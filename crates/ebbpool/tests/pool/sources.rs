//! What is particular to the sources, and to prefetching.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ebbpool::adaptor::Prefetch;
use ebbpool::sim::{Call, Outcome, Sim, Usage, Violation};
use ebbpool::source::{Async, Callbacks, Cuda, Managed, Pinned, System};
use ebbpool::{After, Backend, Block, Buffer, Device, Error, OutOfMemory, Pool, Resource, Stream, Trimmed};

use crate::rig::faults::with_failure;
use crate::rig::{Kind, Rig, out_of_memory, span};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    a_stream_fills_writes_and_reads_every_kind_of_memory,
    a_stream_copies_between_any_two_kinds_of_memory,
    a_copy_onto_itself_is_refused,
    kernels_use_every_kind_of_memory_that_they_reach,
    a_block_is_aligned_as_asked,
    a_huge_size_is_out_of_memory_with_the_figures,
    a_foreign_block_or_stream_is_refused_and_the_block_handed_back,
    a_free_waits_for_the_work_on_its_stream,
    managed_memory_stops_at_what_the_device_has_free,
    a_trim_empties_the_drivers_pool,
    prefetching_harms_no_kind_of_memory,
    a_device_may_share_with_itself_but_not_with_another_backend,
);

cases!(on [sim, cuda]:
    the_drivers_pool_reuses_a_free_without_waiting,
    a_free_to_the_drivers_pool_on_another_stream_follows_the_allocation,
    a_trim_that_does_not_wait_reports_pending_frees,
    a_trim_leaves_at_most_what_it_is_told_to_keep,
    dropping_a_source_waits_and_returns_its_live_blocks,
    a_free_after_the_device_spares_the_legacy_stream_so_that_a_busy_thread_can_exit,
);

cases!(on [sim]:
    // On a GPU this would leave the process with the driver's fault, and another test's thread unable to exit.
    the_drivers_pool_is_ordered_with_the_legacy_stream,
    an_empty_block_makes_no_driver_call,
    a_failed_allocation_loses_nothing,
    a_failed_free_leaves_the_block_live,
    a_trim_waits_only_for_the_streams_that_freed,
    frees_on_streams_that_are_gone_do_not_pile_up,
    only_managed_memory_is_prefetched,
    a_refused_prefetch_still_gives_the_block,
);

type Open = fn(&Device) -> Box<dyn Resource>;

const SOURCES: [(&str, Open); 6] = [
    ("Cuda", |device| Box::new(Cuda::new(device).unwrap())),
    ("Async", |device| Box::new(Async::new(device).unwrap())),
    ("Managed", |device| Box::new(Managed::new(device).unwrap())),
    ("Pinned", |device| Box::new(Pinned::new(device).unwrap())),
    ("System", |device| Box::new(System::new(device).unwrap())),
    ("Callbacks", |device| Box::new(callbacks_over(Cuda::new(device).unwrap()))),
];

fn sources(device: &Device) -> impl Iterator<Item = (&'static str, Box<dyn Resource>)> {
    SOURCES.into_iter().map(|(name, open)| (name, open(device)))
}

fn callbacks_over(upstream: impl Resource + 'static) -> Callbacks {
    let device = upstream.device().clone();
    let shared = Arc::new((upstream, Mutex::new(HashMap::new())));
    let for_free = shared.clone();
    let allocate = move |size, align, stream: &Stream| {
        let block = shared.0.allocate_aligned(size, align, stream)?;
        let address = block.address();
        shared.1.lock().unwrap().insert(address, block);
        Ok(address)
    };
    let free = move |address, _, stream: &Stream| {
        let mut blocks = for_free.1.lock().unwrap();
        for_free.0.free(blocks.remove(&address).unwrap(), stream).map_err(|failed| {
            let error = failed.error().clone();
            blocks.insert(address, failed.into_block());
            error
        })
    };
    // SAFETY: the upstream makes the same promises.
    unsafe { Callbacks::new(&device, allocate, free) }.unwrap()
}

fn fill(block: &Block, byte: u8, stream: &Stream) {
    // SAFETY: the block is live, and each case orders its use.
    unsafe { stream.fill(block.address(), block.size(), byte) }.unwrap();
}

fn contents(block: &Block, stream: &Stream) -> Vec<u8> {
    let mut bytes = vec![0; block.size() as usize];
    // SAFETY: as in `fill`.
    unsafe { stream.read(block.address(), &mut bytes) }.unwrap();
    bytes
}

fn calls_of<T>(sim: &Sim, work: impl FnOnce() -> T) -> (T, Vec<Call>) {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    sim.intercept(move |call| {
        seen.lock().unwrap().push(call);
        Outcome::Proceed
    });
    let result = work();
    (result, calls.lock().unwrap().clone())
}

fn a_stream_fills_writes_and_reads_every_kind_of_memory(rig: &Rig) {
    for (name, source) in sources(&rig.device) {
        let stream = rig.stream();
        let block = source.allocate(8, &stream).unwrap();
        rig.delay(&stream);
        fill(&block, 1, &stream);
        // SAFETY: the bytes are in the block.
        unsafe {
            stream.write(block.address() + 2, &[2, 3, 4]).unwrap();
            stream.fill(block.address() + 4, 2, 5).unwrap();
        }
        assert_eq!(contents(&block, &stream), [1, 1, 2, 3, 5, 5, 1, 1], "{name}");
        source.free(block, &stream).unwrap();
    }
}

fn a_stream_copies_between_any_two_kinds_of_memory(rig: &Rig) {
    let (stream, all) = (rig.stream(), sources(&rig.device).collect::<Vec<_>>());
    let pairs = all.iter().flat_map(|from| all.iter().map(move |to| (from, to)));
    for (((from_name, from), (to_name, to)), byte) in pairs.zip(1..) {
        let (original, copy) = (from.allocate(3, &stream).unwrap(), to.allocate(5, &stream).unwrap());
        rig.delay(&stream);
        fill(&original, byte, &stream);
        fill(&copy, 0, &stream);
        // SAFETY: both sides are in their blocks.
        unsafe { stream.copy(copy.address() + 1, original.address(), 3) }.unwrap();
        fill(&original, 0, &stream);
        assert_eq!(contents(&copy, &stream), [0, byte, byte, byte, 0], "from {from_name} to {to_name}");
    }
}

fn a_copy_onto_itself_is_refused(rig: &Rig) {
    let (source, stream) = (Cuda::new(&rig.device).unwrap(), rig.stream());
    let at = source.allocate(KIB, &stream).unwrap().address();
    // SAFETY: all of it is in the block.
    let copy = |to, from, len| unsafe { stream.copy(at + to, at + from, len) };
    assert!(matches!(copy(0, 7, 8), Err(Error::InvalidArgument(_))));
    assert!(matches!(copy(7, 0, 8), Err(Error::InvalidArgument(_))));
    copy(8, 0, 8).and(copy(0, 0, 0)).unwrap();
}

fn kernels_use_every_kind_of_memory_that_they_reach(rig: &Rig) {
    let reaches_system = System::new(&rig.device).unwrap().kernels_can_use();
    for (name, source) in sources(&rig.device).filter(|(name, _)| *name != "System" || reaches_system) {
        let stream = rig.stream();
        let filled = rig.fill(source.allocate(5 * MIB + 3, &stream).unwrap(), &stream);
        assert!(rig.is_intact(&filled, &stream), "{name}");
    }
}

fn a_block_is_aligned_as_asked(rig: &Rig) {
    for (name, source) in sources(&rig.device) {
        let stream = rig.stream();
        for align in [1, 512, 8 * KIB, 2 * MIB, GIB] {
            let block = source.allocate_aligned(700, align, &stream).unwrap();
            assert_eq!((block.address() % align.max(256), block.size()), (0, 700), "{name}, aligned to {align}");
            fill(&block, 9, &stream);
            assert_eq!(contents(&block, &stream), [9; 700]);
            source.free(block, &stream).unwrap();
        }
        for align in [0, 768, 2 * GIB] {
            assert!(matches!(source.allocate_aligned(1, align, &stream), Err(Error::InvalidArgument(_))), "{name}");
        }
    }
}

fn a_huge_size_is_out_of_memory_with_the_figures(rig: &Rig) {
    for (name, source) in sources(&rig.device) {
        let stream = rig.stream();
        source.free(source.allocate(KIB, &stream).unwrap(), &stream).unwrap();
        let _live = source.allocate(1000, &stream).unwrap();
        for size in [1 << 47, 1 << 48, (1 << 48) + 1, u64::MAX - 255, u64::MAX] {
            let lack = out_of_memory(source.allocate_aligned(size, GIB, &stream));
            assert_eq!((lack.requested_bytes, lack.live_bytes), (size, 1000), "{name}");
            assert!(lack.held_bytes >= 1000, "{name}");
            assert_eq!(lack.device_free_bytes.is_none(), ["Pinned", "System"].contains(&name), "{name}");
        }
    }
}

fn a_foreign_block_or_stream_is_refused_and_the_block_handed_back(rig: &Rig) {
    let (stream, foreign) = (rig.stream(), Stream::new(&Sim::new(GIB).device()).unwrap());
    for ((name, source), (_, twin)) in sources(&rig.device).zip(sources(&rig.device)) {
        assert!(matches!(source.allocate(KIB, &foreign), Err(Error::InvalidArgument(_))), "{name}");
        let mut block = source.allocate(KIB, &stream).unwrap();
        // SAFETY: no source accepts it.
        let forged = unsafe { Block::from_raw(block.address(), KIB) };
        assert!(source.free(forged, &stream).is_err(), "{name}");
        for (resource, stream) in [(&twin, &stream), (&source, &foreign)] {
            let failed = resource.free(block, stream).unwrap_err();
            assert!(matches!(failed.error(), Error::InvalidArgument(_)), "{name}");
            block = failed.into_block();
        }
        fill(&block, 1, &stream);
        source.free(block, &stream).unwrap();
    }
}

fn a_free_waits_for_the_work_on_its_stream(rig: &Rig) {
    for ((name, source), kind) in sources(&rig.device).zip(Kind::ALL.into_iter().cycle()) {
        let (a, b) = (rig.stream_of(kind), rig.stream_of(kind));
        let first = source.allocate(KIB, &a).unwrap();
        b.wait_for(&a).unwrap();
        rig.delay(&b);
        fill(&first, 1, &b);
        source.free(first, &b).unwrap();
        let second = source.allocate(KIB, &a).unwrap();
        fill(&second, 2, &a);
        b.synchronize().unwrap();
        assert_eq!(contents(&second, &a), [2; KIB as usize], "{name}");
    }
}

fn managed_memory_stops_at_what_the_device_has_free(rig: &Rig) {
    let (managed, stream) = (Managed::new(&rig.device).unwrap(), rig.stream());
    // Other cases share the host, so what is free there varies.
    let margin = if rig.device.backend() == Backend::Host { 256 * GIB } else { GIB };
    let other = Cuda::new(&rig.device).unwrap();
    let _taken = other.allocate(2 * GIB, &stream).unwrap();
    let size = rig.device.memory().unwrap().free_bytes + margin;
    assert!(out_of_memory(managed.allocate(size, &stream)).device_free_bytes.is_some_and(|free| free < size));
}

fn a_trim_empties_the_drivers_pool(rig: &Rig) {
    let (source, stream) = (Prefetch::new(Async::new(&rig.device).unwrap()), rig.stream());
    let held = || source.upstream().held_bytes().unwrap();
    let [kept, freed] = [(); 2].map(|()| rig.fill(source.allocate(64 * MIB, &stream).unwrap(), &stream));
    assert!(held() >= 128 * MIB);
    source.free(freed.block, &stream).unwrap();
    let (before, trimmed) = (held(), source.trim(0).unwrap());
    assert_eq!((trimmed.held_bytes, trimmed.released_bytes, trimmed.pending_bytes), (held(), before - held(), 0));
    assert!(held() < 128 * MIB && held() == 64 * MIB + trimmed.pinned_bytes, "{trimmed:?}");
    assert!(rig.is_intact(&kept, &stream));
    source.free(kept.block, &stream).unwrap();
    assert_eq!((source.trim(0).unwrap().held_bytes, held()), (0, 0));
}

fn prefetching_harms_no_kind_of_memory(rig: &Rig) {
    for (name, source) in sources(&rig.device) {
        let (source, stream) = (Prefetch::new(source), rig.stream());
        source.free(source.allocate(0, &stream).unwrap(), &stream).unwrap();
        let block = source.allocate_aligned(KIB, 8 * KIB, &stream).unwrap();
        fill(&block, 3, &stream);
        assert_eq!((block.address() % (8 * KIB), contents(&block, &stream)), (0, vec![3; KIB as usize]), "{name}");
        source.free(block, &stream).unwrap();
    }
}

fn a_device_may_share_with_itself_but_not_with_another_backend(rig: &Rig) {
    let source = Cuda::new(&rig.device).unwrap();
    source.share_with(&rig.device).unwrap();
    let other = if rig.simulator().is_some() { Device::host().unwrap() } else { Sim::new(GIB).device() };
    assert!(matches!(source.share_with(&other), Err(Error::InvalidArgument(_))));
}

fn the_drivers_pool_reuses_a_free_without_waiting(rig: &Rig) {
    let (source, stream) = (Async::new(&rig.device).unwrap(), rig.stream());
    let first = source.allocate(64 * MIB, &stream).unwrap();
    let (freed, stall) = (span(&first), rig.stall(&stream));
    source.free(rig.fill(first, &stream).block, &stream).unwrap();
    let second = rig.fill(source.allocate(64 * MIB, &stream).unwrap(), &stream);
    drop(stall);
    assert_eq!(span(&second.block), freed);
    assert!(rig.is_intact(&second, &stream));
}

fn a_free_to_the_drivers_pool_on_another_stream_follows_the_allocation(rig: &Rig) {
    for kinds in Kind::pairs() {
        let (source, a, b) = (Async::new(&rig.device).unwrap(), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let first = source.allocate(64 * MIB, &a).unwrap();
        let stall = rig.stall(&a);
        source.free(rig.fill(first, &a).block, &a).unwrap();
        // Nobody uses this one, so B has no reason to wait for A before it frees it.
        source.free(source.allocate(64 * MIB, &a).unwrap(), &b).unwrap();
        let third = rig.fill(source.allocate(64 * MIB, &b).unwrap(), &b);
        drop(stall);
        assert!(rig.is_intact(&third, &b), "{kinds:?}");
    }
}

fn a_trim_that_does_not_wait_reports_pending_frees(rig: &Rig) {
    let (source, stream) = (Async::new(&rig.device).unwrap(), rig.stream());
    let block = source.allocate(64 * MIB, &stream).unwrap();
    let (held, stall) = (source.held_bytes().unwrap(), rig.stall(&stream));
    source.free(block, &stream).unwrap();
    let trimmed = source.try_trim(0).unwrap();
    assert_eq!((trimmed.released_bytes, trimmed.held_bytes, trimmed.pending_bytes), (0, held, 64 * MIB));
    drop(stall);
    stream.synchronize().unwrap();
    let trimmed = source.try_trim(0).unwrap();
    assert_eq!((trimmed.released_bytes, trimmed.held_bytes, trimmed.pending_bytes), (held, 0, 0));
}

fn a_trim_leaves_at_most_what_it_is_told_to_keep(rig: &Rig) {
    let (source, stream) = (Async::new(&rig.device).unwrap(), rig.stream());
    let blocks = [(); 8].map(|()| source.allocate(32 * MIB, &stream).unwrap());
    blocks.into_iter().for_each(|block| source.free(block, &stream).unwrap());
    assert_eq!(source.trim(GIB).unwrap().released_bytes, 0);
    let trimmed = source.trim(150 * MIB).unwrap();
    assert!((64 * MIB..=150 * MIB).contains(&trimmed.held_bytes) && trimmed.pinned_bytes == 0, "{trimmed:?}");
}

fn dropping_a_source_waits_and_returns_its_live_blocks(rig: &Rig) {
    let (stream, free) = (rig.stream(), || rig.device.memory().unwrap().free_bytes);
    for (name, source) in sources(&rig.device) {
        let before = free();
        let block = source.allocate(512 * MIB, &stream).unwrap();
        rig.delay(&stream);
        fill(&block, 1, &stream);
        drop(source);
        // A GPU's driver keeps some memory for itself when a feature is first used.
        assert!(free() + 256 * MIB > before, "{name}");
    }
}

fn the_drivers_pool_is_ordered_with_the_legacy_stream(rig: &Rig) {
    let (source, legacy, other) = (Async::new(&rig.device).unwrap(), rig.legacy_stream(), rig.stream());
    let first = source.allocate(64 * MIB, &legacy).unwrap();
    let (freed, stall) = (span(&first), rig.stall(&legacy));
    source.free(rig.fill(first, &legacy).block, &legacy).unwrap();
    assert_eq!(source.try_trim(0).unwrap().pending_bytes, 64 * MIB);
    let [beside, again] = [&other, &legacy].map(|stream| rig.filled(&source, 64 * MIB, stream));
    drop(stall);
    assert!(rig.is_intact(&beside, &other) && rig.is_intact(&again, &legacy));
    assert!(span(&beside.block) == freed || span(&again.block) == freed);
}

/// A real driver would deadlock in the thread's exit, had the legacy stream waited for its pool.
fn a_free_after_the_device_spares_the_legacy_stream_so_that_a_busy_thread_can_exit(rig: &Rig) {
    let (source, stream, legacy) = (Async::new(&rig.device).unwrap(), rig.stream(), rig.legacy_stream());
    let (block, stall) = (source.allocate(64 * MIB, &stream).unwrap(), rig.stall(&stream));
    source.free_after(block, &legacy, After::Device).unwrap();
    legacy.synchronize().unwrap();
    assert_eq!(source.try_trim(0).unwrap().pending_bytes, 64 * MIB);
    drop(stall);

    let (raw, own) = (rig.stream_of(Kind::Raw), rig.per_thread_stream());
    drop(Buffer::<u8, _>::zeroed(&source, MIB as usize, &raw).unwrap());
    std::thread::scope(|scope| scope.spawn(|| rig.delay(&own)).join().unwrap());
    assert_eq!(source.trim(0).unwrap().held_bytes, 0);
}

fn an_empty_block_makes_no_driver_call(rig: &Rig) {
    for (name, source) in sources(&rig.device) {
        let stream = rig.stream();
        let ((), calls) = calls_of(rig.simulator().unwrap(), || {
            let block = source.allocate_aligned(0, GIB, &stream).unwrap();
            assert_eq!((block.address(), block.size()), (0, 0));
            source.free(block, &stream).unwrap();
        });
        assert_eq!(calls, [], "{name}");
    }
}

fn a_failed_allocation_loses_nothing(rig: &Rig) {
    let (sim, stream, legacy) = (rig.simulator().unwrap(), rig.stream(), rig.legacy_stream());
    let (idle, ways) = (sim.usage(), [(1, &stream), (100, &stream), (1, &legacy), (100, &legacy)]);
    for ((name, open), (run, stream)) in SOURCES.into_iter().flat_map(|source| ways.map(|way| (source, way))) {
        let mut failed = Vec::new();
        for nth in 0.. {
            let source = open(&rig.device);
            let (result, call) = with_failure(sim, nth..nth + run, Outcome::Fail, || source.allocate(MIB, stream));
            let Some(call) = call else { break };
            assert!(matches!(result, Err(Error::Driver(_))), "{name}, {call:?}: {result:?}");
            failed.push(call);
            drop(source);
            assert_eq!(sim.usage(), idle, "{name}, {call:?}");
        }
        assert!(failed.contains(&Call::Allocate), "{name}");
    }
}

fn a_failed_free_leaves_the_block_live(rig: &Rig) {
    let (sim, a, legacy) = (rig.simulator().unwrap(), rig.stream(), rig.legacy_stream());
    let freers = [rig.stream(), legacy];
    for ((name, source), b) in freers.iter().flat_map(|b| sources(&rig.device).map(move |source| (source, b))) {
        let mut refused = Vec::new();
        for nth in 0.. {
            let block = source.allocate(KIB, &a).unwrap();
            fill(&block, 4, &a);
            b.wait_for(&a).unwrap();
            let (result, call) = with_failure(sim, nth..nth + 1, Outcome::Fail, || source.free(block, b));
            if let Err(failed) = result {
                let block = failed.into_block();
                assert_eq!(contents(&block, b), [4; KIB as usize], "{name}, {call:?}");
                source.free(block, b).unwrap();
                refused.extend(call);
            }
            source.trim(0).unwrap();
            assert_eq!(sim.usage().allocations, 0, "{name}, {call:?}");
            if call.is_none() {
                break;
            }
        }
        assert!(refused.contains(&Call::Free), "{name}");
    }
}

fn a_trim_waits_only_for_the_streams_that_freed(rig: &Rig) {
    let (source, stream, bystander) = (Async::new(&rig.device).unwrap(), rig.stream(), rig.stream());
    source.free(source.allocate(MIB, &stream).unwrap(), &stream).unwrap();
    let _stalls = [rig.stall(&bystander), rig.stall(&stream)];
    assert_eq!(source.trim(0).unwrap().released_bytes, MIB);
}

fn frees_on_streams_that_are_gone_do_not_pile_up(rig: &Rig) {
    let (sim, source) = (rig.simulator().unwrap(), Async::new(&rig.device).unwrap());
    for _ in 0..300 {
        let stream = rig.stream();
        source.free(source.allocate(KIB, &stream).unwrap(), &stream).unwrap();
        stream.synchronize().unwrap();
    }
    assert!(sim.usage().events < 100, "{sim:?}");
}

fn only_managed_memory_is_prefetched(rig: &Rig) {
    for (name, source) in sources(&rig.device) {
        let (source, stream) = (Prefetch::new(source), rig.stream());
        let (_block, calls) = calls_of(rig.simulator().unwrap(), || source.allocate(MIB, &stream).unwrap());
        assert_eq!(calls.contains(&Call::Prefetch), name == "Managed", "{name}");
    }
}

fn a_refused_prefetch_still_gives_the_block(rig: &Rig) {
    let (source, stream) = (Prefetch::new(Managed::new(&rig.device).unwrap()), rig.stream());
    rig.simulator().unwrap().intercept(|call| if call == Call::Prefetch { Outcome::Fail } else { Outcome::Proceed });
    assert!(rig.is_intact(&rig.fill(source.allocate(MIB, &stream).unwrap(), &stream), &stream));
}

#[test]
fn a_device_without_pages_has_every_source_and_counts_their_memory() {
    let sim = Sim::without_pages(8 * MIB);
    for (name, source) in sources(&sim.device()) {
        let stream = Stream::new(&sim.device()).unwrap();
        let block = source.allocate(6 * MIB, &stream).unwrap();
        let (usage, on_host) = (sim.usage(), ["Pinned", "System"].contains(&name));
        let expected = if on_host { (0, 6 * MIB) } else { (6 * MIB, 0) };
        assert_eq!((usage.allocations, (usage.held_bytes, usage.host_bytes)), (1, expected), "{name}");
        if !on_host {
            let lack = out_of_memory(source.allocate(3 * MIB, &stream));
            assert_eq!((lack.live_bytes, lack.held_bytes, lack.device_free_bytes), (6 * MIB, 6 * MIB, Some(2 * MIB)));
        }
        source.free(block, &stream).unwrap();
        fill(&source.allocate(8 * MIB, &stream).unwrap(), 1, &stream);
        assert_eq!(source.try_trim(0).unwrap() == Trimmed::default(), name != "Async", "{name}");
    }
    assert_eq!((sim.violations(), sim.usage()), (vec![], Usage::default()));
}

#[test]
fn sharing_opens_present_and_future_blocks_to_a_peer() {
    let sim = Sim::new(GIB);
    let (peer, bystander) = (sim.new_peer(GIB), sim.new_peer(GIB));
    let (source, stream) = (Cuda::new(&sim.device()).unwrap(), Stream::new(&sim.device()).unwrap());
    let allocate = || source.allocate(KIB, &stream).unwrap().address();
    let before = allocate();
    assert!(!sim.can_access(&peer, before));
    source.share_with(&peer.device()).unwrap();
    assert!(sim.can_access(&peer, before) && sim.can_access(&peer, allocate()) && !sim.can_access(&bystander, before));
    assert!(matches!(source.share_with(&Sim::new(GIB).device()), Err(Error::Unavailable(_))));
}

/// The interposer does this when it hears of peer access.
#[test]
fn a_pool_can_be_shared_from_inside_the_call_that_enables_peer_access() {
    let sim = Sim::without_pages(GIB);
    let (peer, pool) = (sim.new_peer(GIB), Pool::new(&sim.device()).unwrap());
    let (inner, device, entered) = (pool.clone(), peer.device(), AtomicBool::new(false));
    sim.intercept(move |call| {
        if call == Call::EnablePeer && !entered.swap(true, Relaxed) {
            inner.share_with(&device).unwrap();
        }
        Outcome::Proceed
    });
    pool.share_with(&peer.device()).unwrap();
    sim.intercept(|_| Outcome::Proceed);
    let stream = Stream::new(&sim.device()).unwrap();
    assert!(sim.can_access(&peer, pool.allocate(KIB, &stream).unwrap().address()));
}

#[test]
fn the_simulator_reports_each_misuse_of_whole_allocations() {
    for (name, open) in SOURCES {
        let sim = Sim::new(GIB);
        let [a, b] = [(); 2].map(|()| Stream::new(&sim.device()).unwrap());
        let source = open(&sim.device());
        let [low, high] = [(); 2].map(|()| source.allocate(KIB, &a).unwrap());
        let (at, address) = (low.address(), high.address());
        assert_eq!(at + KIB, address, "{name}");
        // SAFETY: simulated memory cannot be corrupted.
        let is_refused = |at, len| unsafe { a.fill(at, len, 1) }.is_err();
        assert!(is_refused(at, KIB + 1) && is_refused(address, KIB + 1));
        fill(&low, 1, &a);
        fill(&low, 2, &b);
        source.free(high, &a).unwrap();
        assert!(is_refused(address, 1));
        source.free(low, &a).unwrap();
        let unordered = Violation::UnorderedUse { address: at, len: KIB };
        let expected = [
            Violation::SpansAllocations { address },
            Violation::UnmappedUse { address: address + KIB },
            unordered.clone(),
            Violation::UnmappedUse { address },
            if name == "Async" { unordered } else { Violation::UnmappedInUse { address: at } },
        ];
        assert_eq!(sim.violations(), expected, "{name}");
    }
}

#[test]
fn the_simulated_driver_waits_for_the_whole_device_at_a_plain_free() {
    for (name, open) in SOURCES {
        let sim = Sim::new(GIB);
        let [stream, bystander] = [(); 2].map(|()| Stream::new(&sim.device()).unwrap());
        let source = open(&sim.device());
        let _gate = sim.gate(&bystander).unwrap();
        let freed = source.free(source.allocate(KIB, &stream).unwrap(), &stream);
        let waits = !["Async", "System"].contains(&name);
        assert_eq!((freed.is_err(), sim.violations().contains(&Violation::Deadlock)), (waits, waits), "{name}");
    }
}

/// Callbacks that give `answer` to every request, and list their frees. Those fail while the flag is set.
struct Scripted {
    source: Callbacks,
    stream: Stream,
    frees: Arc<Mutex<Vec<(u64, u64)>>>,
    failing: Arc<AtomicBool>,
}

fn scripted(answer: Result<u64, Error>) -> Scripted {
    let (device, frees, failing) = (Sim::new(GIB).device(), Arc::new(Mutex::new(Vec::new())), Arc::default());
    let (list, fails): (_, Arc<AtomicBool>) = (frees.clone(), Arc::clone(&failing));
    let free = move |address, size, _: &Stream| {
        list.lock().unwrap().push((address, size));
        if fails.load(Relaxed) { Err(Error::Other(Arc::new(std::fmt::Error))) } else { Ok(()) }
    };
    // SAFETY: no case uses the memory, or has two blocks at once.
    let source = unsafe { Callbacks::new(&device, move |_, _, _| answer.clone(), free) }.unwrap();
    Scripted { source, stream: Stream::new(&device).unwrap(), frees, failing }
}

#[test]
fn an_address_from_a_callback_that_will_not_do_is_given_back() {
    for (address, align) in [(0x1001, 1), (0x1100, 512), (1 << 57, 256), (u64::MAX - 255, 256)] {
        let Scripted { source, stream, frees, .. } = scripted(Ok(address));
        assert!(matches!(source.allocate_aligned(1000, align, &stream), Err(Error::InvalidArgument(_))));
        assert_eq!(*frees.lock().unwrap(), [(address, 1000)]);
        drop(source);
        assert_eq!(frees.lock().unwrap().len(), 1);
    }
}

#[test]
fn what_a_callback_would_not_take_back_is_offered_again_at_the_drop() {
    for address in [0x1000, 0x1001] {
        let Scripted { source, stream, frees, failing } = scripted(Ok(address));
        failing.store(true, Relaxed);
        if let Ok(block) = source.allocate(8, &stream) {
            assert!(matches!(source.free(block, &stream).unwrap_err().error(), Error::Other(_)));
        }
        drop(source);
        assert_eq!(*frees.lock().unwrap(), [(address, 8); 2]);
    }
}

#[test]
fn a_callbacks_refusal_reaches_the_caller() {
    let allocate = |answer| {
        let Scripted { source, stream, frees, .. } = scripted(answer);
        let result = source.allocate(8, &stream);
        assert_eq!(*frees.lock().unwrap(), []);
        result
    };
    assert_eq!(out_of_memory(allocate(Ok(0))).requested_bytes, 8);
    assert_eq!(out_of_memory(allocate(Err(OutOfMemory::new(256).into()))).requested_bytes, 8);
    assert!(matches!(allocate(Err(Error::Other(Arc::new(std::fmt::Error)))), Err(Error::Other(_))));
}

#[test]
fn a_trim_returns_what_a_failed_allocation_could_not() {
    Rig::sim(|rig| {
        let (source, stream, sim) = (Async::new(&rig.device).unwrap(), rig.stream(), rig.simulator().unwrap());
        sim.intercept(|call| if matches!(call, Call::Record | Call::Free) { Outcome::Fail } else { Outcome::Proceed });
        source.allocate(MIB, &stream).unwrap_err();
        sim.intercept(|_| Outcome::Proceed);
        assert!(sim.usage().held_bytes > 0);
        assert_eq!((source.trim(0).unwrap().held_bytes, sim.usage().held_bytes), (0, 0));
    });
}
