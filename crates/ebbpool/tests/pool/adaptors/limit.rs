//! `Limit`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{iter, thread};

use ebbpool::adaptor::{FailureCallback, Limit};
use ebbpool::{Error, Resource, Size};

use super::Probe;
use crate::rig::{Rig, out_of_memory};
use crate::{GIB, KIB, MIB};

cases!(on [sim]:
    the_last_byte_fits_and_a_refusal_has_the_figures,
    a_share_is_of_the_device,
    failures_of_the_upstream_leave_the_count_as_it_was,
    a_block_that_was_never_counted_cannot_wrap_the_count,
    threads_get_exactly_the_limit_whatever_is_refused_meanwhile,
);

fn the_last_byte_fits_and_a_refusal_has_the_figures(rig: &Rig) {
    let (limit, stream) = (Limit::new(rig.pool(), 1000).unwrap(), rig.stream());
    let first = limit.allocate(600, &stream).unwrap();
    let error = out_of_memory(limit.allocate(401, &stream));
    assert_eq!((error.requested_bytes, error.live_bytes, error.limit_bytes), (401, 600, Some(1000)));
    assert!(error.to_string().contains("raise the limit"), "{error}");
    let _second = limit.allocate(400, &stream).unwrap();
    assert!(matches!(limit.allocate_aligned(1, 3, &stream), Err(Error::InvalidArgument(_))));
    limit.free(first, &stream).unwrap();
    assert_eq!(limit.live_bytes(), 400);
}

fn a_share_is_of_the_device(rig: &Rig) {
    assert_eq!(Limit::new(rig.pool(), Size::Share(0.25)).unwrap().limit_bytes(), 20 * GIB);
    for share in [-0.1, 1.5, f64::NAN] {
        assert!(matches!(Limit::new(rig.pool(), Size::Share(share)), Err(Error::InvalidArgument(_))), "{share}");
    }
}

fn failures_of_the_upstream_leave_the_count_as_it_was(rig: &Rig) {
    let (limit, stream) = (Limit::new(Probe::new(rig), u64::MAX).unwrap(), rig.stream());
    let block = limit.allocate(KIB, &stream).unwrap();
    out_of_memory(limit.allocate(100 * GIB, &stream));
    let _block = limit.upstream().refused_free(&limit, block, &stream);
    assert_eq!(limit.live_bytes(), KIB);

    let limit = Limit::new(FailureCallback::new(rig.pool_within(2 * MIB), |_| panic!("on purpose")), GIB).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| limit.allocate(4 * MIB, &stream))).is_err());
    assert_eq!(limit.live_bytes(), 0);
}

fn a_block_that_was_never_counted_cannot_wrap_the_count(rig: &Rig) {
    let (limit, stream) = (Limit::new(rig.pool(), MIB).unwrap(), rig.stream());
    limit.free(limit.upstream().allocate(KIB, &stream).unwrap(), &stream).unwrap();
    assert_eq!(limit.live_bytes(), 0);
}

fn threads_get_exactly_the_limit_whatever_is_refused_meanwhile(rig: &Rig) {
    let (limit, stream) = (&Limit::new(rig.pool(), 8000 * KIB).unwrap(), &rig.stream());
    let take_all = move || {
        let take = || limit.allocate(9000 * KIB, stream).or_else(|_| limit.allocate(KIB, stream)).ok();
        let taken = iter::from_fn(take).count();
        assert_eq!(limit.live_bytes(), 8000 * KIB, "refused with room left");
        taken
    };
    let taken: usize =
        thread::scope(|scope| [(); 4].map(|()| scope.spawn(take_all)).map(|thread| thread.join().unwrap()))
            .iter()
            .sum();
    assert_eq!(taken, 8000);
}
