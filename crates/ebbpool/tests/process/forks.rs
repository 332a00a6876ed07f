//! Forks at the worst moments. A child ignores frees, refuses the rest, and never calls its parent's driver.

use std::io::BufWriter;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, thread};

use ebbpool::adaptor::{
    Aligned, FailureCallback, Guarded, Limit, Logging, Prefetch, Recovery, Statistics, Tally, Tracking,
};
use ebbpool::source::{Async, Cuda, System};
use ebbpool::{Binning, Block, Device, FixedSize, Pool, Resource, Stream};

use crate::child::forked;
use crate::{MIB, assert_fails, driver, gpu, wait_for_release_thread, wait_until};

cases!(on [standin, cuda]: a_fork_beside_the_release_thread_and_busy_threads_harms_nobody);
cases!(on [standin]:
    a_fork_while_the_driver_loads_gives_the_child_an_error,
    a_fork_after_a_mere_question_to_the_driver_gives_the_child_an_error,
    a_fork_while_the_release_thread_is_in_the_driver_harms_nobody,
    a_fork_while_another_thread_grows_the_pool_harms_nobody,
    every_inherited_resource_ignores_frees_and_refuses_the_rest,
    inherited_adaptors_report_nothing_whatever_other_threads_were_doing,
    a_child_writes_nothing_to_an_inherited_log,
);

fn has_only_the_host((): ()) {
    assert_fails(Device::cuda(0), "fork");
    assert_fails(Device::auto(0), "fork");
    assert_eq!(Device::current_ordinal(), 0);
    let host = Device::host().unwrap();
    let (pool, stream) = (Pool::new(&host).unwrap(), Stream::new(&host).unwrap());
    assert_eq!(pool.zeroed::<u8>(1, &stream).unwrap().to_vec(&stream).unwrap(), [0]);
}

fn assert_inherited(resource: &dyn Resource, block: Block, stream: &Stream) {
    assert_fails(resource.allocate(1, stream), "fork");
    assert_fails(resource.allocate(MIB, stream), "fork");
    resource.free(block, stream).unwrap();
    assert_fails(resource.trim(0), "fork");
}

/// Forks, and has the child try all that it can with `pool`.
fn fork_with(pool: &Pool, block: Block, stream: &Stream) -> Block {
    forked(block, |block| {
        assert_inherited(pool, block, stream);
        assert_eq!(pool.stats().held_bytes, 0);
        has_only_the_host(());
    })
}

/// Runs `work` while another thread repeats `task`.
fn beside<T>(task: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    let done = AtomicBool::new(false);
    let outcome = thread::scope(|threads| {
        threads.spawn(|| {
            while !done.load(Relaxed) {
                task();
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        done.store(true, Relaxed);
        outcome
    });
    outcome.unwrap()
}

fn a_fork_while_the_driver_loads_gives_the_child_an_error() {
    driver::hold(c"cuInit");
    let loading = thread::spawn(|| Device::cuda(0));
    wait_until(driver::is_holding);
    forked((), has_only_the_host);
    driver::let_go();
    loading.join().unwrap().unwrap();
}

fn a_fork_after_a_mere_question_to_the_driver_gives_the_child_an_error() {
    Device::current_ordinal();
    forked((), has_only_the_host);
}

fn a_fork_while_the_release_thread_is_in_the_driver_harms_nobody() {
    let (device, stream) = gpu();
    let pool = Pool::new(&device).unwrap();
    let [block, freed] = [1, 64 * MIB].map(|size| pool.allocate(size, &stream).unwrap());
    pool.free(freed, &stream).unwrap();
    driver::hold(c"release thread");
    wait_until(driver::is_holding);
    let block = fork_with(&pool, block, &stream);
    let (pool, stream) = forked((pool, stream), drop);
    driver::let_go();
    pool.free(block, &stream).unwrap();
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
}

fn a_fork_while_another_thread_grows_the_pool_harms_nobody() {
    let (device, stream) = gpu();
    let pool = Pool::new(&device).unwrap();
    let block = pool.allocate(1, &stream).unwrap();
    driver::hold(c"cuMemCreate");
    thread::scope(|threads| {
        threads.spawn(|| pool.buffer::<u8>(64 << 20, &stream).unwrap());
        wait_until(driver::is_holding);
        let block = fork_with(&pool, block, &stream);
        driver::let_go();
        pool.free(block, &stream).unwrap();
    });
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
}

fn a_fork_beside_the_release_thread_and_busy_threads_harms_nobody() {
    let (device, stream) = gpu();
    let pool = Pool::new(&device).unwrap();
    let kept = pool.from_host(&[7u8; 9], &stream).unwrap();
    wait_for_release_thread(&pool);
    let task = || {
        drop(pool.buffer::<u8>(8 << 20, &stream).unwrap());
        pool.trim(0).unwrap();
    };
    let block = pool.allocate(1, &stream).unwrap();
    let block = beside(task, || (0..10).fold(block, |block, _| fork_with(&pool, block, &stream)));
    pool.free(block, &stream).unwrap();
    assert_eq!(kept.to_vec(&stream).unwrap(), [7; 9]);
}

fn every_inherited_resource_ignores_frees_and_refuses_the_rest() {
    let (device, stream) = gpu();
    let pool = || Pool::new(&device).unwrap();
    let resources: [Box<dyn Resource>; 14] = [
        Box::new(Aligned::new(pool(), 4096).unwrap()),
        Box::new(FailureCallback::new(Limit::new(pool(), MIB).unwrap(), |_| Recovery::Retry)),
        Box::new(Guarded::new(pool()).unwrap()),
        Box::new(Logging::new(pool(), std::io::sink()).unwrap()),
        Box::new(Prefetch::new(pool())),
        Box::new(Statistics::new(pool())),
        Box::new(Tracking::new(pool()).unwrap()),
        Box::new(Binning::new(pool()).fixed_bin(256).unwrap()),
        Box::new(FixedSize::new(pool(), 1 << 20).unwrap()),
        Box::new(pool().graph_pool().unwrap()),
        Box::new(pool().scope().unwrap()),
        Box::new(Async::new(&device).unwrap()),
        Box::new(Cuda::new(&device).unwrap()),
        Box::new(System::new(&device).unwrap()),
    ];
    for resource in resources {
        let [freed, block, _left] = [(); 3].map(|()| resource.allocate(1, &stream).unwrap());
        resource.free(freed, &stream).unwrap();
        let (resource, block) = forked((resource, block), |(resource, block)| {
            assert_inherited(&resource, block, &stream);
        });
        resource.free(block, &stream).unwrap();
    }
    let (cuda, asynchronous) = (Cuda::new(&device).unwrap(), Async::new(&device).unwrap());
    forked((), |()| {
        assert_fails(Async::new(&device), "fork");
        assert_fails(asynchronous.held_bytes(), "fork");
        assert_fails(cuda.share_with(&device), "fork");
    });
}

fn inherited_adaptors_report_nothing_whatever_other_threads_were_doing() {
    let device = Device::host().unwrap();
    let (stream, source) = (Stream::new(&device).unwrap(), Arc::new(System::new(&device).unwrap()));
    let logged = Logging::new(Statistics::new(source.clone()), std::io::sink()).unwrap();
    let tracked = Tracking::new(&logged).unwrap();
    let (counted, block) = (logged.upstream(), tracked.allocate(1, &stream).unwrap());
    let task = || tracked.free(tracked.allocate(1, &stream).unwrap(), &stream).unwrap();
    let fork = |inherited, _| {
        forked(inherited, |(mut block, scope): (Block, ebbpool::adaptor::StatisticsScope<'_>)| {
            assert_eq!([counted.tally(), scope.tally(), counted.scope().tally()], [Tally::default(); 3]);
            assert_eq!(tracked.leak_report(), None);
            assert!(format!("{source:?}").contains("live_bytes: 0"));
            assert_fails(tracked.label(&block, "mine"), "fork");
            assert_fails(tracked.relocating([&mut block], |_| Ok(())), "fork");
            assert_fails(logged.flush(), "fork");
            assert_inherited(&tracked, block, &stream);
        })
    };
    let (block, _) = beside(task, || (0..50).fold((block, counted.scope()), fork));
    tracked.free(block, &stream).unwrap();
    assert_eq!(counted.tally().live_blocks, 0);
}

fn a_child_writes_nothing_to_an_inherited_log() {
    let (device, stream) = gpu();
    let path = std::env::temp_dir().join(format!("ebbpool-{}.csv", std::process::id()));
    let logged = Logging::new(Pool::new(&device).unwrap(), BufWriter::new(fs::File::create(&path).unwrap())).unwrap();
    let block = logged.allocate(1, &stream).unwrap();
    drop(forked((logged, block), |(logged, block)| assert_inherited(&logged, block, &stream)));
    let text = fs::read_to_string(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!(text.lines().count(), 2, "{text}");
}
