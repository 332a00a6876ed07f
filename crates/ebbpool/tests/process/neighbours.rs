//! Another process that takes the device's free memory between two of our calls.

use ebbpool::{Error, Pool, Release};

use crate::{MIB, driver, gpu};

cases!(on [standin]: memory_taken_between_any_two_calls_is_an_out_of_memory_error_that_loses_nothing);

fn memory_taken_between_any_two_calls_is_an_out_of_memory_error_that_loses_nothing() {
    const WANTED: u64 = 96 * MIB;
    // The neighbour leaves nothing, a part of what is wanted, or enough.
    for (legacy_ipc, left) in [false, true].into_iter().flat_map(|ipc| [0, 40 * MIB, WANTED].map(|left| (ipc, left))) {
        let mut refusals = 0;
        for calls in 0.. {
            let (device, stream) = gpu();
            let pool = Pool::builder(&device).legacy_ipc(legacy_ipc).release(Release::Never).build().unwrap();
            let kept = pool.from_host(&[7u8; 9], &stream).unwrap();
            driver::take_memory_after(calls, left);
            let outcome = pool.allocate(WANTED, &stream);
            let came_in_time = driver::return_memory();
            pool.check();
            let block = outcome.unwrap_or_else(|error| {
                let is_true = |lack: &ebbpool::OutOfMemory| lack.device_free_bytes.is_some_and(|free| free < WANTED);
                assert!(matches!(&error, Error::OutOfMemory(lack) if is_true(lack)), "after {calls} calls: {error}");
                refusals += 1;
                pool.allocate(WANTED, &stream).unwrap()
            });
            // SAFETY: it is the last byte of a block that is live on this stream.
            unsafe { stream.fill(block.address() + WANTED - 1, 1, 1) }.unwrap();
            assert_eq!(kept.to_vec(&stream).unwrap(), [7; 9]);
            drop((kept, pool, stream));
            assert_eq!(driver::things(), 0);
            if !came_in_time {
                break;
            }
        }
        assert_eq!(refusals > 0, left < WANTED, "{refusals} refusals with {left} bytes left");
    }
}
