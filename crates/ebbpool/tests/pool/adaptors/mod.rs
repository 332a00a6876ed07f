//! Each adaptor's own behaviour, and here what all of them promise about their upstream.

mod aligned;
mod failure_callback;
mod guarded;
mod limit;
mod logging;
mod probe;
mod statistics;
mod tracking;

use std::io;

use ebbpool::adaptor::{Aligned, FailureCallback, Guarded, Limit, Logging, Recovery, Statistics, Tracking};
use ebbpool::{Block, Error, Resource, Wait};

use crate::rig::Rig;
use crate::{KIB, MIB};
use probe::Probe;

cases!(on [sim]:
    a_trim_passes_down_and_its_report_comes_back,
    an_empty_block_takes_nothing_from_the_upstream,
    a_failed_free_hands_the_block_back_to_be_freed_again,
    a_block_of_another_pool_is_refused_and_handed_back,
);

fn each_adaptor(rig: &Rig, case: impl Fn(&str, &dyn Resource, &Probe)) {
    let probe = &Probe::new(rig);
    case("aligned", &Aligned::new(probe, 4 * KIB).unwrap(), probe);
    case("failure callback", &FailureCallback::new(probe, |_| Recovery::GiveUp), probe);
    case("guarded", &Guarded::new(probe).unwrap(), probe);
    case("limit", &Limit::new(probe, MIB).unwrap(), probe);
    case("logging", &Logging::new(probe, io::sink()).unwrap(), probe);
    case("statistics", &Statistics::new(probe), probe);
    case("tracking", &Tracking::new(probe).unwrap(), probe);
}

fn a_trim_passes_down_and_its_report_comes_back(rig: &Rig) {
    each_adaptor(rig, |name, adaptor, probe| {
        let reports = [adaptor.trim(5).unwrap(), adaptor.try_trim(7).unwrap()];
        assert_eq!(reports.map(|report| report.held_bytes), [5, 7], "{name}");
        assert_eq!(probe.take_trims(), [(5, Wait::Yes), (7, Wait::No)], "{name}");
    });
}

fn an_empty_block_takes_nothing_from_the_upstream(rig: &Rig) {
    let stream = rig.stream();
    each_adaptor(rig, |name, adaptor, probe| {
        let empty = adaptor.allocate(0, &stream).unwrap();
        assert_eq!((empty.address(), probe.pool.stats().held_bytes), (0, 0), "{name}");
        adaptor.free(empty, &stream).unwrap();
        adaptor.free(Block::empty(), &stream).unwrap();
    });
}

fn a_failed_free_hands_the_block_back_to_be_freed_again(rig: &Rig) {
    let stream = rig.stream();
    each_adaptor(rig, |name, adaptor, probe| {
        let block = adaptor.allocate(KIB, &stream).unwrap();
        let address = block.address();
        let block = probe.refused_free(adaptor, block, &stream);
        assert_eq!((block.address(), block.size()), (address, KIB), "{name}");
        adaptor.free(block, &stream).unwrap();
        assert_eq!(probe.pool.stats().live_bytes, 0, "{name}");
    });
}

fn a_block_of_another_pool_is_refused_and_handed_back(rig: &Rig) {
    let (other, stream) = (rig.pool(), rig.stream());
    each_adaptor(rig, |name, adaptor, _| {
        let foreign = other.allocate(KIB, &stream).unwrap();
        let failed = adaptor.free(foreign, &stream).unwrap_err();
        assert!(matches!(failed.error(), Error::InvalidArgument(why) if why.contains("another pool")), "{name}");
        other.free(failed.into_block(), &stream).unwrap();
    });
}
