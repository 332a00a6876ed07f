//! Forked children, and the end of the process.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use ebbpool::{After, Block, Device, Error, Pool, Resource, Result, Stream, current_resource};

use crate::fork::in_child;
use crate::rig::Rig;
use crate::{ALL, MIB, assert_all};

cases!(on [host, cuda]: a_child_ignores_frees_refuses_the_rest_and_leaves_its_parent_whole);
cases!(on [host]:
    a_child_can_make_a_host_pool_whatever_other_threads_were_doing,
    what_a_child_writes_through_inherited_addresses_is_its_own,
);

#[track_caller]
fn assert_refused<T>(result: Result<T>) {
    assert!(matches!(result, Err(Error::Unavailable(why)) if why.contains("fork")));
}

fn a_child_ignores_frees_refuses_the_rest_and_leaves_its_parent_whole(rig: &Rig) {
    let (pool, s) = (rig.pool(), rig.stream());
    let (mut buffer, scope) = (pool.buffer::<u8>(ALL, &s).unwrap(), pool.scope().unwrap());
    buffer.fill(7, &s).unwrap();
    let shared = pool.from_host(&[7u8; 9], &s).unwrap().into_shared();
    let blocks = [&pool as &dyn Resource, &pool, &pool, &scope, &scope].map(|from| from.allocate(MIB, &s).unwrap());
    let inherited = (pool, s, buffer, shared, scope, blocks);
    let (ended_well, (pool, s, buffer, shared, ..)) =
        in_child(inherited, |(pool, s, mut buffer, shared, scope, blocks)| {
            let [mut a, b, c, d, _left_to_the_scope] = blocks;
            assert!(pool.device().is_inherited());
            assert_refused(pool.allocate(MIB, &s));
            assert_refused(scope.allocate(MIB, &s));
            assert_refused(pool.trim(0));
            assert_refused(pool.relocate([&mut a], u64::MAX, &s));
            // SAFETY: nothing in this process uses the pool.
            assert_refused(unsafe { pool.compact() });
            assert_refused(pool.on_collect(|_| {}));
            assert_refused(buffer.fill(0, &s));
            assert_refused(buffer.resize(1, &s));
            assert_refused(shared.to_vec(&s));
            assert_refused(shared.export(None));
            assert_refused(s.synchronize());
            assert_refused(Stream::new(pool.device()));
            assert_refused(Pool::new(pool.device()));
            if pool.device().backend() == ebbpool::Backend::Cuda {
                assert_refused(Device::cuda(0));
            }
            pool.free(a, &s).and(pool.free_after(b, &s, After::Device)).and(pool.free_where_allocated(c)).unwrap();
            scope.free(d, &s).unwrap();
            buffer.free().unwrap();
            let host = Device::host().unwrap();
            let (own, stream) = (Pool::new(&host).unwrap(), &Stream::new(&host).unwrap());
            assert_all(own.zeroed(ALL, stream).unwrap().to_vec(stream), 0);
            own.trim(0).unwrap();
        });
    assert!(ended_well && !pool.device().is_inherited());
    assert_all(buffer.to_vec(&s), 7);
    assert_all(shared.to_vec(&s), 7);
}

fn what_a_child_writes_through_inherited_addresses_is_its_own(rig: &Rig) {
    let (pool, s) = (rig.pool_within(64 * MIB), rig.stream());
    let [freed, kept] = rig.stripes(&pool, 8, 8 * MIB, &s);
    freed.into_iter().for_each(|filled| pool.free(filled.block, &s).unwrap());
    let moved = rig.filled(&pool, 32 * MIB, &s);
    assert!(pool.stats().pages_moved > 0);
    // SAFETY: the block is live host memory, and each slice is dropped before the next is made.
    let bytes =
        |block: &Block| unsafe { std::slice::from_raw_parts_mut(block.address() as *mut u8, block.size() as _) };
    let is_all = |block: &Block, byte| bytes(block) == vec![byte; block.size() as usize];
    let churn = || Pool::new(pool.device()).unwrap().buffer::<u8>(1, &s).is_ok();
    thread::scope(|threads| {
        // Mappings come and go during the forks.
        threads.spawn(|| (0..200).all(|_| churn()));
        for filled in kept.iter().chain([&moved]) {
            let (block, before) = (&filled.block, bytes(&filled.block).to_vec());
            let child = |()| {
                assert!(*bytes(block) == before);
                bytes(block).fill(1);
                assert!(in_child((), |()| bytes(block).fill(2)).0 && is_all(block, 1));
            };
            assert!(in_child((), child).0 && rig.is_intact(filled, &s));
        }
    });
}

fn a_child_can_make_a_host_pool_whatever_other_threads_were_doing(_: &Rig) {
    let work = || {
        let device = Device::host().unwrap();
        let (resource, stream) = (current_resource(&device).unwrap(), Stream::new(&device).unwrap());
        resource.free(resource.allocate(1, &stream).unwrap(), &stream).unwrap();
    };
    work();
    let done = AtomicBool::new(false);
    let ended_well = thread::scope(|threads| {
        threads.spawn(|| {
            while !done.load(Relaxed) {
                work();
            }
        });
        let ended_well = (0..100).all(|_| in_child((), |()| work()).0);
        done.store(true, Relaxed);
        ended_well
    });
    assert!(ended_well);
}

#[test]
fn an_exit_with_live_buffers_and_busy_threads_is_clean_and_silent() {
    const NAME: &str = "processes::an_exit_with_live_buffers_and_busy_threads_is_clean_and_silent";
    if std::env::var_os("EBBPOOL_TEST_EXITS").is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again.args([NAME, "--exact", "--nocapture"]).env("EBBPOOL_TEST_EXITS", "1").output().unwrap();
        return assert!(
            output.status.success() && output.stdout.ends_with(b"exits\n") && output.stderr.is_empty(),
            "{output:?}"
        );
    }
    let device = Device::auto(0).unwrap();
    let (pool, stream) = (Pool::new(&device).unwrap(), Stream::new(&device).unwrap());
    let _live = pool.zeroed::<u8>(ALL, &stream).unwrap();
    let (started, has_started) = std::sync::mpsc::channel();
    thread::spawn(move || {
        // The driver may shut down first, so errors are no fault.
        loop {
            let _ = (pool.zeroed::<u8>(ALL, &stream).map(drop), started.send(()));
        }
    });
    has_started.recv().unwrap();
    if device.backend() == ebbpool::Backend::Host {
        // SAFETY: it only ends the child, through the exit handlers, as a program would.
        assert!(in_child((), |()| unsafe { libc::exit(0) }).0);
    }
    println!("exits");
    std::process::exit(0);
}
