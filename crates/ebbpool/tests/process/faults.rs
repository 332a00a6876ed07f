//! A sticky error, after which the driver fails every call.

use std::thread;
use std::time::{Duration, Instant};

use ebbpool::adaptor::Guarded;
use ebbpool::source::{Async, Cuda};
use ebbpool::{After, Block, Buffer, Device, Pool, PoolBuilder, Release, Resource, Stream};

use crate::{MIB, assert_fails, driver, gpu, wait_for_release_thread};

cases!(on [standin, cuda]: after_a_sticky_error_calls_name_it_and_nothing_hangs);
cases!(on [standin]:
    after_a_sticky_error_the_release_thread_slows_to_its_ticks,
    a_sticky_error_ends_the_waits_of_other_threads,
);

const CAUSE: &str = "illegal memory access";

/// For a call that may have no need of the driver.
#[track_caller]
fn may_fail(result: ebbpool::Result<()>, cause: &str) {
    if result.is_err() {
        assert_fails(result, cause);
    }
}

/// Pools and sources in the middle of their work: with live blocks, free ones, and fences on several kinds of stream.
pub struct Busy {
    device: Device,
    streams: [Stream; 3],
    pools: Vec<(Pool, Buffer<u8>, [Block; 3])>,
    others: Vec<(Box<dyn Resource>, Block)>,
}

impl Busy {
    pub fn new(release: Release) -> Self {
        let (device, first) = gpu();
        // SAFETY: the default stream always exists.
        let streams = [first, Stream::new(&device).unwrap(), unsafe { Stream::raw(&device, 0) }];
        let builder = || Pool::builder(&device).release(release);
        let start = |builder: PoolBuilder| {
            let (pool, [a, b, _]) = (builder.build().unwrap(), &streams);
            let buffer = pool.zeroed(9, a).unwrap();
            buffer.to_vec(b).unwrap();
            let blocks = streams.each_ref().map(|stream| pool.allocate(MIB, stream).unwrap());
            driver::stall();
            for stream in &streams {
                pool.free(pool.allocate(4 * MIB, stream).unwrap(), stream).unwrap();
                pool.free_after(pool.allocate(2 * MIB, stream).unwrap(), stream, After::Device).unwrap();
            }
            (pool, buffer, blocks)
        };
        let others: [Box<dyn Resource>; 3] = [
            Box::new(Async::new(&device).unwrap()),
            Box::new(Cuda::new(&device).unwrap()),
            Box::new(Guarded::new(Cuda::new(&device).unwrap()).unwrap()),
        ];
        let others = others.map(|other| {
            let [freed, live] = [(); 2].map(|()| other.allocate(MIB, &streams[0]).unwrap());
            other.free(freed, &streams[0]).unwrap();
            (other, live)
        });
        let pools = [builder(), builder().legacy_ipc(true)].map(start).into();
        Self { device, streams, pools, others: others.into() }
    }

    pub fn stream(&self) -> &Stream {
        &self.streams[0]
    }

    pub fn pool(&self) -> &Pool {
        &self.pools[0].0
    }

    /// Tries everything, and drops it all. What needs the driver must fail for `cause`.
    pub fn assert_lost(self, cause: &str) {
        let [a, b, _] = &self.streams;
        assert_fails(self.device.memory(), cause);
        assert_fails(a.synchronize(), cause);
        assert_fails(a.wait_for(b), cause);
        assert_fails(Stream::new(&self.device), cause);
        for (pool, buffer, blocks) in self.pools {
            for (stream, block) in self.streams.iter().zip(blocks) {
                assert_fails(pool.allocate(256 * MIB, stream), cause);
                may_fail(pool.free(block, stream).map_err(Into::into), cause);
            }
            assert_fails(buffer.to_vec(a), cause);
            // On a larger device, handles are larger, and live blocks may pin them all.
            if driver::is_standin() {
                assert_fails(pool.trim(0), cause)
            } else {
                may_fail(pool.trim(0).map(drop), cause)
            }
            may_fail(pool.try_trim(0).map(drop), cause);
            // SAFETY: nothing else uses the pool.
            assert_fails(unsafe { pool.compact() }, cause);
            may_fail(buffer.free(), cause);
            pool.check();
        }
        for (other, block) in self.others {
            assert_fails(other.allocate(MIB, a), cause);
            assert_fails(other.free(block, a).map_err(Into::into), cause);
        }
    }
}

fn after_a_sticky_error_calls_name_it_and_nothing_hangs() {
    let busy = Busy::new(Release::Auto);
    driver::fault(busy.stream());
    wait_for_release_thread(busy.pool());
    busy.assert_lost(CAUSE);
}

fn after_a_sticky_error_the_release_thread_slows_to_its_ticks() {
    let (device, stream) = gpu();
    let pool = Pool::builder(&device).release(Release::Immediate).build().unwrap();
    let blocks = [(); 8].map(|()| pool.allocate(32 * MIB, &stream).unwrap());
    driver::stall();
    blocks.into_iter().for_each(|block| pool.free_after(block, &stream, After::Device).unwrap());
    driver::fault(&stream);
    // It polls 100 times, and then ticks twice a second, with a few calls each time. A slow machine only makes it call less.
    let (start, before) = (Instant::now(), pool.stats().background_calls);
    thread::sleep(Duration::from_secs(2));
    let calls = pool.stats().background_calls - before;
    let runs = 100 + 2 * (start.elapsed().as_secs() + 1);
    assert!((1..=8 * runs).contains(&calls), "{calls} calls in at most {runs} runs");
    assert_eq!(pool.stats().held_bytes, 256 * MIB);
}

fn a_sticky_error_ends_the_waits_of_other_threads() {
    let (device, stream) = gpu();
    let pool = Pool::builder(&device).limit(32 * MIB).release(Release::Never).build().unwrap();
    pool.free(pool.allocate(32 * MIB, &stream).unwrap(), &stream).unwrap();
    driver::hold(c"cuMemUnmap");
    thread::scope(|threads| {
        let trim = threads.spawn(|| pool.trim(0));
        crate::wait_until(driver::is_holding);
        // Both have to wait for the memory that is on its way out.
        let waiting = [
            threads.spawn(|| pool.trim(0).map(drop)),
            threads.spawn(|| pool.zeroed::<u8>(32 << 20, &stream).map(drop)),
        ];
        thread::sleep(Duration::from_millis(50));
        assert!(!waiting.iter().any(|thread| thread.is_finished()));
        driver::fault(&stream);
        driver::let_go();
        assert_fails(trim.join().unwrap(), CAUSE);
        let [other_trim, allocation] = waiting.map(|thread| thread.join().unwrap());
        assert_fails(allocation, CAUSE);
        may_fail(other_trim, CAUSE);
    });
    pool.check();
}
