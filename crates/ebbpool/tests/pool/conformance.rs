//! What every stream-ordered allocator must do. To test another, implement `Subject` and add a line below.

use std::thread;

use ebbpool::{Error, Pool};

use crate::rig::{Dice, Filled, Kind, Rig, Subject, out_of_memory, overlap, span};
use crate::{GIB, KIB, MIB};

macro_rules! conforms {
    ($name:ident: $subject:ty) => {
        mod $name {
            use super::*;
            cases!(on [sim, host, cuda]:
                blocks_are_aligned_to_256_bytes<$subject>,
                a_larger_alignment_is_given_on_request<$subject>,
                an_alignment_that_is_not_a_power_of_two_is_refused<$subject>,
                an_empty_block_takes_nothing_and_can_be_freed<$subject>,
                a_huge_size_is_an_error_and_never_a_small_block<$subject>,
                live_blocks_never_overlap_and_keep_their_contents<$subject>,
                a_stream_reuses_what_it_freed_without_waiting<$subject>,
                another_stream_gets_a_freed_block_only_after_its_work<$subject>,
                a_block_freed_on_another_stream_waits_for_that_stream<$subject>,
                a_block_freed_on_another_stream_still_waits_for_its_previous_owner<$subject>,
                a_block_outlives_the_stream_that_allocated_it<$subject>,
                any_thread_may_allocate_and_any_other_may_free<$subject>,
                running_out_of_memory_harms_nothing<$subject>,
            );
        }
    };
}

conforms!(pool: Pool);

/// A limit, and the size of a block that takes all of it.
const ALL: u64 = 16 * MIB;

fn blocks_are_aligned_to_256_bytes<S: Subject>(rig: &Rig) {
    let (subject, stream) = (S::open(&rig.device, None), rig.stream());
    for size in [1, 255, 256, 257, 1000, MIB - 1, MIB, MIB + 1, 2 * MIB + 3, 33 * MIB + 7, 1] {
        let block = subject.allocate(size, &stream).unwrap();
        assert_eq!((block.address() % 256, block.size()), (0, size));
        assert!(rig.is_intact(&rig.fill(block, &stream), &stream));
    }
}

fn a_larger_alignment_is_given_on_request<S: Subject>(rig: &Rig) {
    let (subject, stream) = (S::open(&rig.device, None), rig.stream());
    let mut live = Vec::new();
    for align in [1, 64, 512, 4 * KIB, MIB, 2 * MIB, 64 * MIB, GIB] {
        for size in [1, 700, 3 * MIB + 1] {
            let block = subject.allocate_aligned(size, align, &stream).unwrap();
            assert_eq!(block.address() % align.max(256), 0, "{size} bytes aligned to {align}");
            live.push(rig.fill(block, &stream));
        }
    }
    assert_apart(&live);
    for filled in live {
        assert!(rig.is_intact(&filled, &stream));
        subject.free(filled.block, &stream).unwrap();
    }
}

fn an_alignment_that_is_not_a_power_of_two_is_refused<S: Subject>(rig: &Rig) {
    let (subject, stream) = (S::open(&rig.device, None), rig.stream());
    for align in [0, 3, 257, 768, 3 * MIB, u64::MAX] {
        let result = subject.allocate_aligned(KIB, align, &stream);
        assert!(matches!(result, Err(Error::InvalidArgument(_))), "aligned to {align}: {result:?}");
    }
}

fn an_empty_block_takes_nothing_and_can_be_freed<S: Subject>(rig: &Rig) {
    for kind in Kind::ALL {
        let (subject, stream) = (S::open(&rig.device, Some(ALL)), rig.stream_of(kind));
        let before = subject.allocate(0, &stream).unwrap();
        let everything = rig.filled(&subject, ALL, &stream);
        let after = subject.allocate_aligned(0, 4 * KIB, &stream).unwrap();
        for empty in [before, after] {
            assert_eq!(empty.size(), 0);
            subject.free(empty, &stream).unwrap();
        }
        assert!(rig.is_intact(&everything, &stream));
    }
}

fn a_huge_size_is_an_error_and_never_a_small_block<S: Subject>(rig: &Rig) {
    let (subject, stream) = (S::open(&rig.device, None), rig.stream());
    // A size that wrapped around would fit in this.
    subject.free(subject.allocate(KIB, &stream).unwrap(), &stream).unwrap();
    for size in [1 << 47, 1 << 48, 1 << 50, 1 << 63, u64::MAX - 255, u64::MAX - 3, u64::MAX] {
        assert_eq!(out_of_memory(subject.allocate(size, &stream)).requested_bytes, size);
        assert_eq!(out_of_memory(subject.allocate_aligned(size, GIB, &stream)).requested_bytes, size);
    }
}

fn live_blocks_never_overlap_and_keep_their_contents<S: Subject>(rig: &Rig) {
    for kind in Kind::ALL {
        let (subject, stream) = (S::open(&rig.device, None), rig.stream_of(kind));
        let (mut dice, mut live) = (Dice(1), Vec::new());
        for _ in 0..5 {
            live.extend((0..100).map(|_| rig.filled(&subject, dice.size(24), &stream)));
            assert_apart(&live);
            for _ in 0..70 {
                let filled = live.swap_remove(dice.below(live.len() as u64) as usize);
                rig.consume(&filled, &stream);
                subject.free(filled.block, &stream).unwrap();
            }
        }
        assert!(live.iter().all(|filled| rig.is_intact(filled, &stream)), "{kind:?}");
    }
}

fn a_stream_reuses_what_it_freed_without_waiting<S: Subject>(rig: &Rig) {
    for kind in Kind::ALL {
        let (subject, stream) = (S::open(&rig.device, Some(ALL)), rig.stream_of(kind));
        let first = subject.allocate(ALL, &stream).unwrap();
        let stall = rig.stall(&stream);
        let freed = rig.free_busy(&subject, first, &stream);
        let second = rig.filled(&subject, ALL, &stream);
        drop(stall);
        assert_eq!(span(&second.block), freed, "{kind:?}");
        assert!(rig.is_intact(&second, &stream), "{kind:?}");
    }
}

fn another_stream_gets_a_freed_block_only_after_its_work<S: Subject>(rig: &Rig) {
    for kinds in Kind::pairs() {
        let (subject, a, b) = (S::open(&rig.device, Some(ALL)), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let first = subject.allocate(ALL, &a).unwrap();
        let stall = rig.stall(&a);
        let freed = rig.free_busy(&subject, first, &a);
        let second = rig.filled(&subject, ALL, &b);
        drop(stall);
        assert_eq!(span(&second.block), freed, "{kinds:?}");
        assert!(rig.is_intact(&second, &b), "{kinds:?}");
    }
}

fn a_block_freed_on_another_stream_waits_for_that_stream<S: Subject>(rig: &Rig) {
    for kinds in Kind::pairs() {
        let (subject, a, b) = (S::open(&rig.device, Some(ALL)), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let first = rig.filled(&subject, ALL, &a);
        b.wait_for(&a).unwrap();
        let stall = rig.stall(&b);
        rig.consume(&first, &b);
        let freed = rig.free_busy(&subject, first.block, &b);
        let second = rig.filled(&subject, ALL, &a);
        drop(stall);
        assert_eq!(span(&second.block), freed, "{kinds:?}");
        assert!(rig.is_intact(&second, &a), "{kinds:?}");
    }
}

fn a_block_freed_on_another_stream_still_waits_for_its_previous_owner<S: Subject>(rig: &Rig) {
    for kinds in Kind::pairs() {
        let (subject, a, b) = (S::open(&rig.device, Some(ALL)), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let first = subject.allocate(ALL, &a).unwrap();
        let stall = rig.stall(&a);
        let freed = rig.free_busy(&subject, first, &a);
        // Nobody uses this one, so B has no reason to wait for A before it frees it.
        subject.free(subject.allocate(ALL, &a).unwrap(), &b).unwrap();
        let third = rig.filled(&subject, ALL, &b);
        drop(stall);
        assert_eq!(span(&third.block), freed, "{kinds:?}");
        assert!(rig.is_intact(&third, &b), "{kinds:?}");
    }
}

fn a_block_outlives_the_stream_that_allocated_it<S: Subject>(rig: &Rig) {
    for kind in Kind::ALL {
        let (subject, a, b) = (S::open(&rig.device, Some(ALL)), rig.stream_of(kind), rig.stream());
        let first = subject.allocate(ALL, &a).unwrap();
        let stall = rig.stall(&a);
        let freed = rig.free_busy(&subject, first, &a);
        let orphan = subject.allocate(ALL, &a).unwrap();
        drop(a);
        subject.free(orphan, &b).unwrap();
        let third = rig.filled(&subject, ALL, &b);
        drop(stall);
        assert_eq!(span(&third.block), freed, "{kind:?}");
        assert!(rig.is_intact(&third, &b), "{kind:?}");
    }
}

fn any_thread_may_allocate_and_any_other_may_free<S: Subject>(rig: &Rig) {
    let (subject, stream) = (&S::open(&rig.device, None), &rig.stream());
    let allocate = |seed| {
        let mut dice = Dice(seed);
        (0..50).map(|_| rig.filled(subject, dice.size(22), stream)).collect::<Vec<_>>()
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
                subject.free(filled.block, stream).unwrap();
            }
        });
    });
}

fn running_out_of_memory_harms_nothing<S: Subject>(rig: &Rig) {
    let (subject, stream) = (S::open(&rig.device, Some(ALL)), rig.stream());
    let first = rig.filled(&subject, ALL / 2, &stream);
    assert_eq!(out_of_memory(subject.allocate(ALL / 2 + 1, &stream)).requested_bytes, ALL / 2 + 1);
    let second = rig.filled(&subject, ALL / 2, &stream);
    out_of_memory(subject.allocate(1, &stream));
    for filled in [first, second] {
        assert!(rig.is_intact(&filled, &stream));
        subject.free(filled.block, &stream).unwrap();
    }
    assert!(rig.is_intact(&rig.filled(&subject, ALL, &stream), &stream));
}

#[track_caller]
fn assert_apart(live: &[Filled]) {
    let mut spans: Vec<_> = live.iter().map(|filled| span(&filled.block)).collect();
    spans.sort_by_key(|span| span.start);
    assert_eq!(spans.windows(2).find(|pair| overlap(&pair[0], &pair[1])), None);
}
