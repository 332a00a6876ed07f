//! Contexts that end under a pool. The streams and events of one that is gone must never reach the driver.

use ebbpool::{Device, Pool, Release, Stream};

use crate::faults::Busy;
use crate::{driver, gpu, wait_for_release_thread};

cases!(on [standin, cuda]:
    after_a_reset_calls_name_it_and_the_pool_can_be_dropped,
    after_a_reset_the_device_opens_anew_and_old_pools_stay_out_of_the_new_context,
    a_pool_outlives_the_context_that_was_current_when_it_was_made,
);
cases!(on [standin]: after_a_reset_the_release_thread_touches_nothing_that_is_gone);

const CAUSE: &str = "has been reset";

fn after_a_reset_calls_name_it_and_the_pool_can_be_dropped() {
    let busy = Busy::new(Release::Never);
    driver::reset();
    busy.assert_lost(CAUSE);
}

fn after_a_reset_the_device_opens_anew_and_old_pools_stay_out_of_the_new_context() {
    let busy = Busy::new(Release::Never);
    driver::reset();
    driver::start_again();
    let (device, stream) = gpu();
    assert!(device != *busy.stream().device() && device == Device::cuda(0).unwrap());
    let buffer = Pool::new(&device).unwrap().from_host(&[1, 2], &stream).unwrap();
    busy.assert_lost(CAUSE);
    assert_eq!(buffer.to_vec(&stream).unwrap(), [1, 2]);
}

fn after_a_reset_the_release_thread_touches_nothing_that_is_gone() {
    let (device, stream) = gpu();
    let pool = Pool::builder(&device).release(Release::Immediate).build().unwrap();
    let block = pool.allocate(4 << 20, &stream).unwrap();
    driver::stall();
    pool.free(block, &stream).unwrap();
    // A reset must not overlap a call on a stream or an event, so the thread is kept between two of its polls.
    driver::hold(c"cuThreadExchangeStreamCaptureMode");
    crate::wait_until(driver::is_holding);
    driver::reset();
    driver::start_again();
    driver::let_go();
    wait_for_release_thread(&pool);
    crate::assert_fails(pool.trim(0), CAUSE);
}

fn a_pool_outlives_the_context_that_was_current_when_it_was_made() {
    let device = Device::cuda(0).unwrap();
    let (pool, stream, buffer) = driver::in_another_context(|| {
        let (pool, stream) = (Pool::new(&device).unwrap(), Stream::new(&device).unwrap());
        let buffer = pool.from_host(&[1, 2], &stream).unwrap();
        (pool, stream, buffer)
    });
    assert_eq!(buffer.to_vec(&stream).unwrap(), [1, 2]);
    drop(buffer);
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
}
