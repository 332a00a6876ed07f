//! The end of the process, and of a pool, in any order.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use ebbpool::{Buffer, Device, Pool, Release, Stream};

use crate::child::{Library, exit, with_library};
use crate::{MIB, driver, gpu, wait_for_release_thread, wait_until};

cases!(on [standin, cuda]:
    an_exit_with_live_buffers_busy_threads_and_the_release_thread_is_clean,
    a_pool_may_be_dropped_after_the_driver_has_shut_down,
);
cases!(on [standin]:
    an_exit_does_not_wait_for_ever_for_a_release_thread_that_is_stuck,
    buffers_outlive_their_pool_and_the_last_gives_everything_back,
);

/// One whose release thread has something to do at each tick.
fn pool_with_free_memory(device: &Device, stream: &Stream) -> Pool {
    let pool = Pool::new(device).unwrap();
    std::mem::forget(pool.zeroed::<u8>(1, stream).unwrap());
    pool.free(pool.allocate(64 * MIB, stream).unwrap(), stream).unwrap();
    pool
}

fn an_exit_with_live_buffers_busy_threads_and_the_release_thread_is_clean() {
    static TURNS: AtomicU32 = AtomicU32::new(0);
    let (device, stream) = gpu();
    let pool = pool_with_free_memory(&device, &stream);
    wait_for_release_thread(&pool);
    let eager = Pool::builder(&device).release(Release::Immediate).build().unwrap();
    for pool in [pool, eager.clone(), eager] {
        let stream = Stream::new(&device).unwrap();
        thread::spawn(move || {
            // The driver may shut down first, so errors are no fault.
            loop {
                let _ = (pool.zeroed::<u8>(2 << 20, &stream).map(drop), pool.try_trim(0), TURNS.fetch_add(1, Relaxed));
            }
        });
    }
    wait_until(|| TURNS.load(Relaxed) > 30);
    exit();
}

fn a_pool_may_be_dropped_after_the_driver_has_shut_down() {
    static LATE: Mutex<Option<(Buffer<u8>, Pool, Stream)>> = Mutex::new(None);
    extern "C" fn drop_late() {
        drop(LATE.lock().unwrap().take().unwrap());
    }
    // SAFETY: a panic there aborts. It comes before the driver's own handlers, and so runs after them.
    unsafe { libc::atexit(drop_late) };
    let (device, stream) = gpu();
    let pool = pool_with_free_memory(&device, &stream);
    *LATE.lock().unwrap() = Some((pool.zeroed(9, &stream).unwrap(), pool, stream));
}

#[test]
fn the_release_thread_stops_before_the_driver_even_if_a_host_pool_came_first() {
    with_library(Library::Standin(&[]), &[("STANDIN_SLOW_SHUTDOWN", "1")], || {
        let _first = Pool::new(&Device::host().unwrap()).unwrap();
        let (device, stream) = gpu();
        let _pool = pool_with_free_memory(&device, &stream);
        exit();
    });
}

fn an_exit_does_not_wait_for_ever_for_a_release_thread_that_is_stuck() {
    let (device, stream) = gpu();
    let _pool = pool_with_free_memory(&device, &stream);
    driver::hold(c"release thread");
    wait_until(driver::is_holding);
    exit();
}

fn buffers_outlive_their_pool_and_the_last_gives_everything_back() {
    let (device, stream) = gpu();
    let pool = Pool::new(&device).unwrap();
    let (buffer, shared) = (pool.from_host(&[1, 2], &stream).unwrap(), pool.zeroed::<u8>(3, &stream).unwrap());
    let (alias, _never_freed) = (shared.into_shared().view(1..).unwrap(), pool.allocate(MIB, &stream).unwrap());
    drop((pool, stream));
    let other = Stream::new(&device).unwrap();
    assert_eq!(buffer.to_vec(&other).unwrap(), [1, 2]);
    drop(buffer);
    assert_eq!(alias.to_vec(&other).unwrap(), [0, 0]);
    assert!(driver::things() > 0);
    drop((other, alias));
    assert_eq!(driver::things(), 0);
}
