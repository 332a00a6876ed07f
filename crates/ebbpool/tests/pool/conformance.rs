//! What every resource must do. To test another resource or stack, add a line below.

use std::sync::Arc;
use std::{io, thread};

use ebbpool::adaptor::{Aligned, FailureCallback, Guarded, Limit, Logging, Prefetch, Recovery, Statistics, Tracking};
use ebbpool::source::{Async, Callbacks, Cuda, Managed, Pinned, System};
use ebbpool::{Binning, Block, Error, FixedSize, Pool, Release, Resource, Result};

use crate::rig::{Dice, Filled, Kind, Line, Rig, Site, out_of_memory, overlap, span};
use crate::{GIB, KIB, MIB};

/// `conforms!(name on [backends]: |site| resource, traits)`. The resource is made from a [`Site`], and may use `?`.
/// The backends default to all, and the traits are methods of [`Line`].
macro_rules! conforms {
    ($name:ident: $($rest:tt)+) => {
        conforms!($name on [sim, host, cuda]: $($rest)+);
    };
    ($name:ident on $backends:tt: |$site:ident| $resource:expr $(, $method:ident($($value:expr)?))*) => {
        mod $name {
            use super::*;
            const LINE: Line = Line::new(|$site| Ok(Box::new($resource)))$(.$method($($value)?))*;
            cases!(on $backends:
                blocks_are_aligned_to_256_bytes(&LINE),
                a_larger_alignment_is_given_on_request(&LINE),
                an_alignment_that_is_not_a_power_of_two_is_refused(&LINE),
                an_empty_block_takes_nothing_and_can_be_freed(&LINE),
                a_huge_size_is_an_error_and_never_a_small_block(&LINE),
                live_blocks_never_overlap_and_keep_their_contents(&LINE),
                a_stream_reuses_what_it_freed_without_waiting(&LINE),
                another_stream_gets_a_freed_block_only_after_its_work(&LINE),
                a_block_freed_on_another_stream_waits_for_that_stream(&LINE),
                a_block_freed_on_another_stream_still_waits_for_its_previous_owner(&LINE),
                a_block_outlives_the_stream_that_allocated_it(&LINE),
                any_thread_may_allocate_and_any_other_may_free(&LINE),
                running_out_of_memory_harms_nothing(&LINE),
                a_trim_keeps_live_blocks_and_returns_all_the_rest(&LINE),
            );
        }
    };
}

conforms!(pool: |site| site.pool()?);
conforms!(aligned: |site| Aligned::new(site.pool()?, 4 * KIB)?.with_threshold(KIB));
conforms!(failure_callback: |site| retrying_once(site.pool()?));
conforms!(guarded: |site| Guarded::new(site.pool()?)?, blocking_free(), overhead(2 * MIB));
conforms!(limit: |site| site.limited(Pool::new(&site.device)?)?, new_addresses());
conforms!(logging: |site| Logging::new(site.pool()?, io::sink())?);
conforms!(statistics: |site| Statistics::new(site.pool()?));
conforms!(tracking: |site| Tracking::new(site.pool()?)?);
conforms!(static_stack: |site| Statistics::new(Tracking::new(retrying_once(site.limited(site.pool()?)?))?));
conforms!(boxed_stack: |site| every_adaptor_boxed(site)?, blocking_free(), overhead(2 * MIB));
conforms!(immediate_release: |site| site.builder().release(Release::Immediate).build()?, new_addresses());

conforms!(cuda_source: |site| site.limited(Cuda::new(&site.device)?)?, blocking_free(), new_addresses());
conforms!(async_source: |site| site.limited(Async::new(&site.device)?)?, new_addresses());
conforms!(prefetched_managed: |site| site.limited(Prefetch::new(Managed::new(&site.device)?))?, blocking_free(), new_addresses());
conforms!(pinned_source: |site| site.limited(Pinned::new(&site.device)?)?, blocking_free(), new_addresses());
conforms!(system_source on [sim, host]: |site| site.limited(System::new(&site.device)?)?, blocking_free(), new_addresses());
conforms!(callbacks: |site| site.limited(called_back(Cuda::new(&site.device)?)?)?, blocking_free(), new_addresses());

conforms!(legacy_ipc: |site| site.builder().legacy_ipc(true).build()?, blocking_free());
conforms!(pool_over_async: |site| site.builder().upstream(Async::new(&site.device)?).build()?);
conforms!(pool_over_managed: |site| site.builder().upstream(Managed::new(&site.device)?).build()?, blocking_free());
conforms!(pool_over_pinned: |site| site.builder().upstream(Pinned::new(&site.device)?).build()?, blocking_free());
conforms!(pool_over_system on [sim, host]: |site| site.builder().upstream(System::new(&site.device)?).build()?, blocking_free());
conforms!(pool_over_pool: |site| Pool::builder(&site.device).upstream(site.pool()?).build()?);
conforms!(binning: |site| site.limited(Binning::new(Pool::new(&site.device)?).fixed_bin(KIB)?.fixed_bin(MIB)?)?, new_addresses());
// One bin takes all but the largest sizes of the cases.
conforms!(fixed_size: |site| site.limited(fixed_up_to(ALL, Pool::new(&site.device)?)?)?, new_addresses());

fn fixed_up_to(size: u64, pool: Pool) -> Result<Binning> {
    Binning::new(pool.clone()).bin(size, FixedSize::new(pool, size)?)
}

/// Callbacks that draw on `source`.
fn called_back(source: Cuda) -> Result<Callbacks> {
    let device = source.device().clone();
    let allocating = Arc::new(Tracking::new(source)?);
    let freeing = allocating.clone();
    let allocate = move |size, align, stream: &_| Ok(allocating.allocate_aligned(size, align, stream)?.address());
    // SAFETY: the source keeps the order, and each address is freed once.
    unsafe {
        Callbacks::new(&device, allocate, move |at, size, stream| Ok(freeing.free(Block::from_raw(at, size), stream)?))
    }
}

fn retrying_once<R: Resource>(upstream: R) -> FailureCallback<R> {
    FailureCallback::new(upstream, |failure| if failure.attempt == 1 { Recovery::Retry } else { Recovery::GiveUp })
}

fn every_adaptor_boxed(site: &Site) -> Result<Box<dyn Resource>> {
    let mut stack: Box<dyn Resource> = Box::new(site.pool()?);
    stack = Box::new(Guarded::new(stack)?);
    stack = Box::new(Aligned::new(stack, 512)?);
    stack = Box::new(Limit::new(stack, 8 * GIB)?);
    stack = Box::new(retrying_once(stack));
    stack = Box::new(Tracking::new(stack)?);
    stack = Box::new(Statistics::new(stack));
    Ok(Box::new(Logging::new(stack, io::sink())?))
}

/// A limit, and the size of a block that takes all of it.
const ALL: u64 = 16 * MIB;

fn blocks_are_aligned_to_256_bytes(rig: &Rig, line: &Line) {
    let (resource, stream) = (line.open(rig, None), rig.stream());
    for size in [1, 255, 256, 257, 1000, MIB - 1, MIB, MIB + 1, 2 * MIB + 3, 33 * MIB + 7, 1] {
        let block = resource.allocate(size, &stream).unwrap();
        assert_eq!((block.address() % 256, block.size()), (0, size));
        assert!(rig.is_intact(&rig.fill(block, &stream), &stream));
    }
}

fn a_larger_alignment_is_given_on_request(rig: &Rig, line: &Line) {
    let (resource, stream) = (line.open(rig, None), rig.stream());
    let mut live = Vec::new();
    for align in [1, 64, 512, 4 * KIB, MIB, 2 * MIB, 64 * MIB, GIB] {
        for size in [1, 700, 3 * MIB + 1] {
            let block = resource.allocate_aligned(size, align, &stream).unwrap();
            assert_eq!(block.address() % align.max(256), 0, "{size} bytes aligned to {align}");
            live.push(rig.fill(block, &stream));
        }
    }
    assert_apart(&live);
    for filled in live {
        assert!(rig.is_intact(&filled, &stream));
        resource.free(filled.block, &stream).unwrap();
    }
}

fn an_alignment_that_is_not_a_power_of_two_is_refused(rig: &Rig, line: &Line) {
    let (resource, stream) = (line.open(rig, None), rig.stream());
    for align in [0, 3, 257, 768, 3 * MIB, u64::MAX] {
        let result = resource.allocate_aligned(KIB, align, &stream);
        assert!(matches!(result, Err(Error::InvalidArgument(_))), "aligned to {align}: {result:?}");
    }
}

fn an_empty_block_takes_nothing_and_can_be_freed(rig: &Rig, line: &Line) {
    for kind in Kind::ALL {
        let (resource, stream) = (line.open(rig, Some(ALL)), rig.stream_of(kind));
        let before = resource.allocate(0, &stream).unwrap();
        let everything = rig.filled(&resource, ALL, &stream);
        let after = resource.allocate_aligned(0, 4 * KIB, &stream).unwrap();
        for empty in [before, after] {
            assert_eq!(empty.size(), 0);
            resource.free(empty, &stream).unwrap();
        }
        assert!(rig.is_intact(&everything, &stream));
    }
}

fn a_huge_size_is_an_error_and_never_a_small_block(rig: &Rig, line: &Line) {
    let (resource, stream) = (line.open(rig, None), rig.stream());
    // A size that wrapped around would fit in this.
    resource.free(resource.allocate(KIB, &stream).unwrap(), &stream).unwrap();
    for size in [1 << 47, 1 << 48, 1 << 50, 1 << 63, u64::MAX - 255, u64::MAX - 3, u64::MAX] {
        assert_eq!(out_of_memory(resource.allocate(size, &stream)).requested_bytes, size);
        assert_eq!(out_of_memory(resource.allocate_aligned(size, GIB, &stream)).requested_bytes, size);
    }
}

fn live_blocks_never_overlap_and_keep_their_contents(rig: &Rig, line: &Line) {
    for kind in Kind::ALL {
        let (resource, stream) = (line.open(rig, None), rig.stream_of(kind));
        let (mut dice, mut live) = (Dice(1), Vec::new());
        for _ in 0..5 {
            live.extend((0..100).map(|_| rig.filled(&resource, dice.size(24), &stream)));
            assert_apart(&live);
            for _ in 0..70 {
                let filled = live.swap_remove(dice.below(live.len() as u64) as usize);
                rig.consume(&filled, &stream);
                resource.free(filled.block, &stream).unwrap();
            }
        }
        assert!(live.iter().all(|filled| rig.is_intact(filled, &stream)), "{kind:?}");
    }
}

fn a_stream_reuses_what_it_freed_without_waiting(rig: &Rig, line: &Line) {
    for kind in Kind::ALL {
        let (resource, stream) = (line.open(rig, Some(ALL)), rig.stream_of(kind));
        let first = resource.allocate(ALL, &stream).unwrap();
        let stall = line.hold_up(rig, &stream);
        let freed = rig.free_busy(&resource, first, &stream);
        let second = rig.filled(&resource, ALL, &stream);
        drop(stall);
        assert!(line.new_addresses || span(&second.block) == freed, "{kind:?}");
        assert!(rig.is_intact(&second, &stream), "{kind:?}");
    }
}

fn another_stream_gets_a_freed_block_only_after_its_work(rig: &Rig, line: &Line) {
    for kinds in Kind::pairs() {
        let (resource, a, b) = (line.open(rig, Some(ALL)), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let first = resource.allocate(ALL, &a).unwrap();
        let stall = line.hold_up(rig, &a);
        let freed = rig.free_busy(&resource, first, &a);
        let second = rig.filled(&resource, ALL, &b);
        drop(stall);
        assert!(line.new_addresses || span(&second.block) == freed, "{kinds:?}");
        assert!(rig.is_intact(&second, &b), "{kinds:?}");
    }
}

fn a_block_freed_on_another_stream_waits_for_that_stream(rig: &Rig, line: &Line) {
    for kinds in Kind::pairs() {
        let (resource, a, b) = (line.open(rig, Some(ALL)), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let first = rig.filled(&resource, ALL, &a);
        b.wait_for(&a).unwrap();
        let stall = line.hold_up(rig, &b);
        rig.consume(&first, &b);
        let freed = rig.free_busy(&resource, first.block, &b);
        let second = rig.filled(&resource, ALL, &a);
        drop(stall);
        assert!(line.new_addresses || span(&second.block) == freed, "{kinds:?}");
        assert!(rig.is_intact(&second, &a), "{kinds:?}");
    }
}

fn a_block_freed_on_another_stream_still_waits_for_its_previous_owner(rig: &Rig, line: &Line) {
    for kinds in Kind::pairs() {
        let (resource, a, b) = (line.open(rig, Some(ALL)), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let first = resource.allocate(ALL, &a).unwrap();
        let stall = line.hold_up(rig, &a);
        let freed = rig.free_busy(&resource, first, &a);
        // Nobody uses this one, so B has no reason to wait for A before it frees it.
        resource.free(resource.allocate(ALL, &a).unwrap(), &b).unwrap();
        let third = rig.filled(&resource, ALL, &b);
        drop(stall);
        assert!(line.new_addresses || span(&third.block) == freed, "{kinds:?}");
        assert!(rig.is_intact(&third, &b), "{kinds:?}");
    }
}

fn a_block_outlives_the_stream_that_allocated_it(rig: &Rig, line: &Line) {
    for kind in Kind::ALL {
        let (resource, a, b) = (line.open(rig, Some(ALL)), rig.stream_of(kind), rig.stream());
        let first = resource.allocate(ALL, &a).unwrap();
        let stall = line.hold_up(rig, &a);
        let freed = rig.free_busy(&resource, first, &a);
        let orphan = resource.allocate(ALL, &a).unwrap();
        drop(a);
        resource.free(orphan, &b).unwrap();
        let third = rig.filled(&resource, ALL, &b);
        drop(stall);
        assert!(line.new_addresses || span(&third.block) == freed, "{kind:?}");
        assert!(rig.is_intact(&third, &b), "{kind:?}");
    }
}

fn any_thread_may_allocate_and_any_other_may_free(rig: &Rig, line: &Line) {
    let (resource, stream) = (&line.open(rig, None), &rig.stream());
    let allocate = |seed| {
        let mut dice = Dice(seed);
        (0..50).map(|_| rig.filled(resource, dice.size(22), stream)).collect::<Vec<_>>()
    };
    let live: Vec<_> = thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|seed| scope.spawn(move || allocate(seed)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_apart(&live);
    thread::scope(|scope| {
        scope.spawn(|| {
            for filled in live {
                assert!(rig.is_intact(&filled, stream));
                resource.free(filled.block, stream).unwrap();
            }
        });
    });
}

fn running_out_of_memory_harms_nothing(rig: &Rig, line: &Line) {
    let (resource, stream) = (line.open(rig, Some(ALL)), rig.stream());
    let first = rig.filled(&resource, ALL / 2, &stream);
    let too_much = ALL / 2 + line.overhead + 1;
    assert_eq!(out_of_memory(resource.allocate(too_much, &stream)).requested_bytes, too_much);
    let second = rig.filled(&resource, ALL / 2, &stream);
    out_of_memory(resource.allocate(line.overhead + 1, &stream));
    for filled in [first, second] {
        assert!(rig.is_intact(&filled, &stream));
        resource.free(filled.block, &stream).unwrap();
    }
    assert!(rig.is_intact(&rig.filled(&resource, ALL, &stream), &stream));
}

fn a_trim_keeps_live_blocks_and_returns_all_the_rest(rig: &Rig, line: &Line) {
    let (resource, streams) = (line.open(rig, None), [rig.stream(), rig.stream()]);
    let mut dice = Dice(2);
    let all: Vec<_> = (0..60).map(|i| (rig.filled(&resource, dice.size(24), &streams[i % 2]), i)).collect();
    let (kept, rest): (Vec<_>, Vec<_>) = all.into_iter().partition(|(_, i)| i % 5 == 0);
    let free = |blocks: Vec<(Filled, usize)>| {
        blocks.into_iter().for_each(|(filled, i)| _ = rig.free_busy(&resource, filled.block, &streams[i % 2]));
    };
    free(rest);
    resource.trim(0).unwrap();
    assert!(kept.iter().all(|(filled, i)| rig.is_intact(filled, &streams[i % 2])));

    free(kept);
    let trimmed = resource.trim(0).unwrap();
    assert_eq!((trimmed.held_bytes, trimmed.pinned_bytes, trimmed.pending_bytes), (0, 0, 0));
    assert_eq!(rig.simulator().map_or(0, |sim| sim.usage().held_bytes), 0);
    for (size, stream) in [KIB, ALL].into_iter().zip(&streams) {
        assert!(rig.is_intact(&rig.filled(&resource, size, stream), stream));
    }
}

#[track_caller]
fn assert_apart(live: &[Filled]) {
    let mut spans: Vec<_> = live.iter().map(|filled| span(&filled.block)).collect();
    spans.sort_by_key(|span| span.start);
    assert_eq!(spans.windows(2).find(|pair| overlap(&pair[0], &pair[1])), None);
}
