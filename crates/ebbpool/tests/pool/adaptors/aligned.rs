//! `Aligned`.

use ebbpool::adaptor::Aligned;
use ebbpool::{Error, Resource};

use crate::rig::Rig;
use crate::{GIB, KIB, MIB};

cases!(on [sim]:
    the_stricter_alignment_wins,
    requests_below_the_threshold_stay_packed,
    a_bad_alignment_is_refused_at_once,
);

fn the_stricter_alignment_wins(rig: &Rig) {
    let (aligned, stream) = (Aligned::new(rig.pool(), 4 * KIB).unwrap(), rig.stream());
    for (asked, given) in [(1, 4 * KIB), (256, 4 * KIB), (512, 4 * KIB), (MIB, MIB), (MIB, MIB)] {
        let block = aligned.allocate_aligned(300, asked, &stream).unwrap();
        assert_eq!((block.address() % given, block.size()), (0, 300), "asked for {asked}");
    }
}

fn requests_below_the_threshold_stay_packed(rig: &Rig) {
    let (aligned, stream) = (Aligned::new(rig.pool(), 64 * KIB).unwrap().with_threshold(KIB), rig.stream());
    let all_aligned = |size| (0..4).all(|_| aligned.allocate(size, &stream).unwrap().address() % (64 * KIB) == 0);
    assert_eq!([KIB - 1, KIB].map(all_aligned), [false, true]);
}

fn a_bad_alignment_is_refused_at_once(rig: &Rig) {
    for align in [0, 768, 2 * GIB] {
        assert!(matches!(Aligned::new(rig.pool(), align), Err(Error::InvalidArgument(_))), "{align}");
    }
}
