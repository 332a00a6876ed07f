//! `Guarded`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool::adaptor::Guarded;
use ebbpool::sim::{Call, Outcome, Sim};
use ebbpool::{Error, Resource, Stream};

use super::Probe;
use crate::rig::Rig;
use crate::{GIB, KIB};

cases!(on [sim, host, cuda]:
    a_stray_write_is_named_and_the_next_free_succeeds,
    freed_memory_is_poisoned_after_the_work_queued_on_it,
);
cases!(on [sim]:
    a_free_that_failed_may_be_repeated_on_another_stream,
    a_stream_of_another_device_is_refused,
    no_failure_of_the_driver_loses_memory,
);

fn read(stream: &Stream, address: u64) -> [u8; 1000] {
    let mut bytes = [0; 1000];
    // SAFETY: the cases read only what is live in the pool, on the stream that last wrote it.
    unsafe { stream.read(address, &mut bytes) }.unwrap();
    bytes
}

fn a_stray_write_is_named_and_the_next_free_succeeds(rig: &Rig) {
    let (guarded, stream) = (Guarded::new(rig.pool()).unwrap(), rig.stream());
    for (align, offset, len) in [(256, -1, 1), (256, 1000, 1), (256, 1002, 4), (256, 1279, 1), (4 * KIB, -256, 1)] {
        let block = guarded.allocate_aligned(1000, align, &stream).unwrap();
        let address = block.address();
        rig.delay(&stream);
        // SAFETY: both are within the pool's block, which holds the guards too.
        unsafe {
            stream.fill(address, 1000, 7).unwrap();
            stream.fill(address.wrapping_add_signed(offset), len as u64, 0).unwrap();
        }
        let failed = guarded.free(block, &stream).unwrap_err();
        let parts = [format!("{address:#x}"), format!("from offset {offset} to offset {} ", offset + len - 1)];
        assert!(
            matches!(failed.error(), Error::Damaged(why) if parts.iter().all(|part| why.contains(part))),
            "{failed}"
        );
        assert_eq!(read(&stream, address), [7; 1000]);
        guarded.free(failed.into_block(), &stream).unwrap();
    }
    assert_eq!(guarded.upstream().stats().live_bytes, 0);
}

fn freed_memory_is_poisoned_after_the_work_queued_on_it(rig: &Rig) {
    let (guarded, stream) = (Guarded::new(rig.pool()).unwrap(), rig.stream());
    let block = guarded.allocate(1000, &stream).unwrap();
    rig.delay(&stream);
    let freed = rig.free_busy(&guarded, block, &stream);
    let next = guarded.allocate(1000, &stream).unwrap();
    assert_eq!(next.address(), freed.start);
    assert_eq!(read(&stream, next.address()), [0xFF; 1000]);
}

fn a_free_that_failed_may_be_repeated_on_another_stream(rig: &Rig) {
    let (guarded, a, b) = (Guarded::new(Probe::new(rig)).unwrap(), rig.stream(), rig.stream());
    let block = guarded.upstream().refused_free(&guarded, guarded.allocate(KIB, &a).unwrap(), &a);
    guarded.free(block, &b).unwrap();
    assert_eq!(rig.simulator().unwrap().violations(), []);
}

fn a_stream_of_another_device_is_refused(rig: &Rig) {
    let (guarded, stream) = (Guarded::new(rig.pool()).unwrap(), rig.stream());
    let foreign = Stream::new(&Sim::new(GIB).device()).unwrap();
    assert!(matches!(guarded.allocate(KIB, &foreign), Err(Error::InvalidArgument(_))));
    let failed = guarded.free(guarded.allocate(KIB, &stream).unwrap(), &foreign).unwrap_err();
    assert!(matches!(failed.error(), Error::InvalidArgument(_)), "{failed}");
    guarded.free(failed.into_block(), &stream).unwrap();
}

fn no_failure_of_the_driver_loses_memory(rig: &Rig) {
    let (guarded, stream, sim) = (Guarded::new(rig.pool()).unwrap(), rig.stream(), rig.simulator().unwrap());
    guarded.free(guarded.allocate(KIB, &stream).unwrap(), &stream).unwrap();
    let before = sim.usage();
    for victim in 0.. {
        let calls = AtomicU64::new(0);
        sim.intercept(move |call| {
            let counts = call != Call::DestroyEvent;
            if counts && calls.fetch_add(1, Relaxed) == victim { Outcome::Fail } else { Outcome::Proceed }
        });
        let outcome = guarded.allocate(KIB, &stream).map(|block| guarded.free(block, &stream));
        match outcome {
            Ok(Ok(())) => {
                assert!(victim > 4, "too few calls failed");
                break;
            }
            Ok(Err(failed)) => guarded.free(failed.into_block(), &stream).unwrap(),
            Err(error) => assert!(matches!(error, Error::Driver(_)), "{error}"),
        }
        assert_eq!((guarded.upstream().stats().live_bytes, sim.usage()), (0, before), "call {victim}");
    }
    sim.intercept(|_| Outcome::Proceed);
}
