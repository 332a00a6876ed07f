//! A pool over an upstream, which it takes chunks from and cannot trust.

use std::sync::{Arc, Mutex};

use ebbpool::adaptor::{Limit, Statistics};
use ebbpool::sim::Sim;
use ebbpool::{Block, Device, Error, FreeError, Pool, Release, Resource, Result, Stream, Trimmed, Wait};

use crate::rig::{Kind, Rig, out_of_memory, overlap, span};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    chunks_that_touch_never_merge,
    a_chunk_goes_back_only_when_it_is_whole,
    at_the_limit_free_chunks_are_swapped_for_a_longer_one,
    an_upstream_that_lacks_the_best_size_is_asked_for_the_least,
    dropping_the_pool_returns_every_chunk,
);

type Counted = Arc<Statistics<Pool>>;

fn counted(rig: &Rig, limit: u64) -> (Pool, Counted) {
    let upstream = Arc::new(Statistics::new(rig.quiet_pool()));
    (rig.builder().upstream(upstream.clone()).limit(limit).release(Release::Never).build().unwrap(), upstream)
}

/// How many chunks are out, and their bytes.
fn out(upstream: &Counted) -> (u64, u64) {
    (upstream.tally().live_blocks as u64, upstream.tally().live_bytes as u64)
}

fn chunks_that_touch_never_merge(rig: &Rig) {
    let ((pool, upstream), stream) = (counted(rig, GIB), rig.stream());
    let blocks = [(); 3].map(|()| pool.allocate(8 * MIB, &stream).unwrap());
    let freed = blocks.map(|block| rig.free_busy(&pool, block, &stream));
    assert!(freed.windows(2).all(|pair| pair[0].end == pair[1].start));
    let longer = rig.filled(&pool, 8 * MIB + 1, &stream);
    assert!(freed.iter().all(|chunk| !overlap(chunk, &span(&longer.block))));
    assert!(out(&upstream) == (4, 34 * MIB) && rig.is_intact(&longer, &stream));
}

fn a_chunk_goes_back_only_when_it_is_whole(rig: &Rig) {
    let ((pool, upstream), a, b) = (counted(rig, 32 * MIB), rig.stream(), rig.stream());
    pool.free(pool.allocate(32 * MIB, &a).unwrap(), &a).unwrap();
    let [first, second, third] = [&a, &b, &a].map(|stream| rig.filled(&pool, 10 * MIB, stream));
    rig.free_all(&pool, [first, third], &a);
    let trimmed = pool.trim(0).unwrap();
    assert_eq!((trimmed.released_bytes, trimmed.pinned_bytes, out(&upstream)), (0, 22 * MIB, (1, 32 * MIB)));
    assert!(rig.is_intact(&second, &b));
    rig.free_all(&pool, [second], &b);
    let trimmed = pool.trim(0).unwrap();
    assert_eq!((trimmed.released_bytes, trimmed.held_bytes, out(&upstream)), (32 * MIB, 0, (0, 0)));
}

fn at_the_limit_free_chunks_are_swapped_for_a_longer_one(rig: &Rig) {
    for kinds in Kind::pairs() {
        let upstream = Arc::new(Statistics::new(rig.pool_within(64 * MIB)));
        let pool = rig.builder().upstream(upstream.clone()).limit(64 * MIB).build().unwrap();
        let (a, b) = (rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let [kept, freed @ ..] = [(); 4].map(|()| rig.filled(&pool, 16 * MIB, &a));
        let stall = rig.stall(&a);
        rig.free_all(&pool, freed, &a);
        let longer = rig.filled(&pool, 48 * MIB, &b);
        drop(stall);
        assert_eq!((out(&upstream), upstream.tally().peak_live_bytes), ((2, 64 * MIB), 64 * MIB), "{kinds:?}");
        assert!(rig.all_intact(&[kept, longer], &b), "{kinds:?}");
    }
}

fn an_upstream_that_lacks_the_best_size_is_asked_for_the_least(rig: &Rig) {
    let upstream = Limit::new(rig.pool(), 260 * MIB).unwrap();
    let (pool, stream) = (rig.builder().upstream(upstream).build().unwrap(), rig.stream());
    let kept = [256 * MIB, 4 * MIB].map(|size| rig.filled(&pool, size, &stream));
    let lack = out_of_memory(pool.allocate(KIB, &stream));
    assert_eq!((lack.requested_bytes, lack.held_bytes), (KIB, 260 * MIB));
    rig.free_all(&pool, kept, &stream);
    assert!(rig.is_intact(&rig.filled(&pool, 260 * MIB, &stream), &stream));
}

fn dropping_the_pool_returns_every_chunk(rig: &Rig) {
    let ((pool, upstream), stream) = (counted(rig, GIB), rig.stream());
    let _live = rig.survivors(&pool, 64 * MIB, MIB, &stream);
    assert!(out(&upstream).0 > 1);
    drop(pool);
    assert_eq!(out(&upstream), (0, 0));
}

#[test]
fn a_device_without_pages_gets_chunks_and_the_statistics_say_so() {
    for (sim, chunked) in [(Sim::new(GIB), false), (Sim::without_pages(GIB), true)] {
        Rig::on(&sim, |rig| {
            let (pool, stream) = (rig.builder().initial_size(8 * MIB).build().unwrap(), rig.stream());
            let kept = rig.survivors(&pool, 256 * MIB, 4 * MIB, &stream);
            assert_eq!((pool.stats().chunked, sim.usage().handles == 0), (chunked, chunked));
            rig.free_all(&pool, kept, &stream);
            assert!(rig.is_intact(&rig.filled(&pool, GIB, &stream), &stream));
        });
    }
}

#[test]
fn chunks_that_start_within_a_page_touch_no_more_than_they_hold() {
    Rig::sim(|rig| {
        let (pool, stream) = (rig.builder().legacy_ipc(true).build().unwrap(), rig.stream());
        let block = pool.allocate(4 * MIB, &stream).unwrap();
        assert_ne!(block.address() % (2 * MIB), 0);
        assert_eq!(pool.touched_bytes(), 4 * MIB);
    });
}

type Hook = Box<dyn FnOnce() -> Result<()> + Send>;

/// An upstream that runs a hook at the start of its next call.
struct Moody {
    pool: Pool,
    hook: Mutex<Option<Hook>>,
}

impl Moody {
    fn under_a_pool(rig: &Rig) -> (Pool, Arc<Self>) {
        let moody = Arc::new(Self { pool: rig.pool(), hook: Mutex::default() });
        (rig.builder().upstream(moody.clone()).limit(64 * MIB).build().unwrap(), moody)
    }

    fn next_time(&self, hook: impl FnOnce() -> Result<()> + Send + 'static) {
        *self.hook.lock().unwrap() = Some(Box::new(hook));
    }

    fn run_hook(&self) -> Result<()> {
        let hook = self.hook.lock().unwrap().take();
        hook.map_or(Ok(()), |hook| hook())
    }
}

// SAFETY: the blocks are the pool's own.
unsafe impl Resource for Moody {
    fn device(&self) -> &Device {
        self.pool.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.run_hook().and_then(|()| self.pool.allocate_aligned(size, align, stream))
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        match self.run_hook() {
            Ok(()) => self.pool.free(block, stream),
            Err(error) => Err(FreeError::new(error, block)),
        }
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.pool.trim_with(keep, wait)
    }
}

#[test]
fn an_upstream_that_fails_is_heard_and_no_chunk_is_lost() {
    Rig::sim(|rig| {
        let ((pool, moody), stream) = (Moody::under_a_pool(rig), rig.stream());
        let fail = || moody.next_time(|| Err(Error::Unavailable("not now".into())));
        fail();
        assert_eq!(pool.allocate(32 * MIB, &stream).unwrap_err().to_string(), "not now");
        rig.free_busy(&pool, pool.allocate(32 * MIB, &stream).unwrap(), &stream);
        fail();
        assert_eq!(pool.allocate(64 * MIB, &stream).unwrap_err().to_string(), "not now");
        fail();
        assert_eq!(pool.trim(0).unwrap_err().to_string(), "not now");
        pool.check();
        assert_eq!((pool.stats().held_bytes, pool.stats().released_bytes), (32 * MIB, 0));
        assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
    });
}

#[test]
fn an_upstream_that_panics_is_an_error_and_the_pool_goes_on() {
    Rig::sim(|rig| {
        let ((pool, moody), stream) = (Moody::under_a_pool(rig), rig.stream());
        moody.next_time(|| panic!("in allocate"));
        assert!(pool.allocate(64 * MIB, &stream).unwrap_err().to_string().contains("panicked"));
        rig.free_busy(&pool, pool.allocate(64 * MIB, &stream).unwrap(), &stream);
        moody.next_time(|| panic!("in free"));
        assert!(pool.trim(0).unwrap_err().to_string().contains("panicked"));
        pool.check();
        assert!(rig.is_intact(&rig.filled(&pool, 64 * MIB, &stream), &stream));
    });
}

#[test]
fn an_upstream_may_call_back_into_the_pool() {
    Rig::sim(|rig| {
        let ((pool, moody), stream) = (Moody::under_a_pool(rig), rig.stream());
        let meddle = || {
            let (pool, stream) = (pool.clone(), stream.clone());
            moody.next_time(move || {
                pool.check();
                pool.free(pool.allocate(8 * MIB, &stream)?, &stream)?;
                out_of_memory(pool.allocate(64 * MIB, &stream));
                pool.trim(0).map(drop)
            });
        };
        meddle();
        let filled = rig.filled(&pool, 32 * MIB, &stream);
        assert!(rig.is_intact(&filled, &stream));
        assert_eq!((pool.stats().allocations, pool.stats().held_bytes), (2, 32 * MIB));
        rig.free_all(&pool, [filled], &stream);
        meddle();
        assert_eq!((pool.trim(0).unwrap().held_bytes, pool.stats().allocations), (0, 3));
    });
}
