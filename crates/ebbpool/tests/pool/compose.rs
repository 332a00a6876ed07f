//! Fixed sizes, bins, stacks of them, and the current resource.

use std::sync::Arc;

use ebbpool::adaptor::Statistics;
use ebbpool::source::Cuda;
use ebbpool::{Binning, Error, FixedSize, Resource, current_resource, reset_current_resource, set_current_resource};

use crate::rig::Rig;
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    a_stack_empties_out_down_to_its_source,
    fixed_blocks_fill_their_chunks_and_empty_chunks_go_back,
    a_fixed_size_refuses_what_is_not_its_own,
    each_size_goes_to_the_smallest_bin_that_takes_it,
);

fn a_stack_empties_out_down_to_its_source(rig: &Rig) {
    let (source, stream) = (Arc::new(Statistics::new(Cuda::new(&rig.device).unwrap())), rig.stream());
    let lower = rig.builder().upstream(source.clone()).build().unwrap();
    let upper = rig.builder().upstream(lower).build().unwrap();
    let top = Binning::new(upper).fixed_bin(KIB).and_then(|top| top.fixed_bin(MIB)).unwrap();
    let sizes = [100, KIB, 5000, MIB, 3 * MIB].into_iter().cycle().take(200);
    let mut blocks: Vec<_> = sizes.map(|size| rig.filled(&top, size, &stream)).collect();
    let last = blocks.swap_remove(5);
    assert!(source.tally().live_blocks > 3);

    rig.free_all(&top, blocks, &stream);
    let (trimmed, out) = (top.trim(0).unwrap(), source.tally());
    assert_eq!((out.live_blocks, trimmed.held_bytes), (1, out.live_bytes as u64));
    assert_eq!(
        (trimmed.pinned_bytes, trimmed.released_bytes),
        (trimmed.held_bytes - KIB, out.total_bytes - trimmed.held_bytes)
    );
    assert!(rig.is_intact(&last, &stream));
    rig.free_all(&top, [last], &stream);
    assert_eq!((top.trim(0).unwrap().held_bytes, source.tally().live_bytes), (0, 0));
}

fn fixed_blocks_fill_their_chunks_and_empty_chunks_go_back(rig: &Rig) {
    let (upstream, stream) = (Arc::new(Statistics::new(rig.pool())), rig.stream());
    let fixed = FixedSize::new(upstream.clone(), 300_000).unwrap();
    assert_eq!(fixed.block_size(), 300_032);
    let mut blocks: Vec<_> = (1..=48).map(|i| rig.filled(&fixed, i * 6000, &stream)).collect();
    assert_eq!((upstream.tally().live_blocks, upstream.tally().live_bytes), (3, 48 * 300_032));
    rig.free_all(&fixed, blocks.drain(1..47), &stream);
    fixed.trim(0).unwrap();
    assert_eq!((upstream.tally().live_blocks, fixed.stats().live_bytes), (2, 2 * 300_032));
    assert!(blocks[0].block.size() == 6000 && rig.all_intact(&blocks, &stream));
}

fn a_fixed_size_refuses_what_is_not_its_own(rig: &Rig) {
    let (pool, stream) = (rig.pool(), rig.stream());
    for size in [0, u64::MAX] {
        assert!(matches!(FixedSize::new(pool.clone(), size), Err(Error::InvalidArgument(_))));
    }
    let fixed = FixedSize::new(pool.clone(), KIB).unwrap();
    assert!(matches!(fixed.allocate(KIB + 1, &stream), Err(Error::InvalidArgument(_))));
    let (ours, theirs) = (fixed.allocate(10, &stream).unwrap(), pool.allocate(10, &stream).unwrap());
    fixed.free(pool.free(ours, &stream).unwrap_err().into_block(), &stream).unwrap();
    pool.free(fixed.free(theirs, &stream).unwrap_err().into_block(), &stream).unwrap();
    assert_eq!(fixed.trim(0).unwrap().held_bytes, 0);
}

fn each_size_goes_to_the_smallest_bin_that_takes_it(rig: &Rig) {
    let ([small, medium, rest], stream) = ([(); 3].map(|()| rig.quiet_pool()), rig.stream());
    let binning = Binning::new(rest.clone()).bin(MIB, medium.clone()).and_then(|b| b.bin(KIB, small.clone())).unwrap();
    let blocks = [1, KIB, KIB + 1, MIB, MIB + 1].map(|size| rig.filled(&binning, size, &stream));
    let pools = [&small, &medium, &rest];
    assert_eq!(pools.map(|pool| pool.stats().live_bytes), [KIB + 1, MIB + KIB + 1, MIB + 1]);
    rig.free_all(&binning, blocks, &stream);
    let trimmed = binning.trim(4 * MIB).unwrap();
    assert_eq!((trimmed.released_bytes, trimmed.held_bytes), (2 * MIB, 4 * MIB));
    assert_eq!(pools.iter().map(|pool| pool.stats().held_bytes).sum::<u64>(), 4 * MIB);
    assert!(matches!(binning.bin(KIB, rest), Err(Error::InvalidArgument(_))));
}

#[test]
fn an_idle_stack_empties_out_by_itself() {
    Rig::sim(|rig| {
        let (pool, stream) = (rig.builder().upstream(rig.pool()).build().unwrap(), rig.stream());
        let top = Binning::new(pool).fixed_bin(MIB).unwrap();
        rig.free_all(&top, rig.survivors(&top, 256 * MIB, 2 * MIB, &stream), &stream);
        stream.synchronize().unwrap();
        rig.advance(90.0);
        assert_eq!(rig.simulator().unwrap().usage().held_bytes, 0);
    });
}

#[test]
fn each_device_has_a_current_resource_of_its_own() {
    Rig::sim_of(GIB, |rig| {
        Rig::sim_of(GIB, |other| {
            let [first, elsewhere] = [rig, other].map(|rig| current_resource(&rig.device).unwrap());
            assert!(*first.device() == rig.device && *elsewhere.device() == other.device);
            assert!(Arc::ptr_eq(&first, &current_resource(&rig.device).unwrap()));

            let mine: Arc<dyn Resource> = Arc::new(rig.pool());
            assert!(Arc::ptr_eq(&set_current_resource(mine.clone()).unwrap(), &first));
            assert!(Arc::ptr_eq(&current_resource(&rig.device).unwrap(), &mine));
            assert!(Arc::ptr_eq(&reset_current_resource(&rig.device).unwrap(), &mine));
            assert!(reset_current_resource(&rig.device).is_none());
            assert!(Arc::ptr_eq(&reset_current_resource(&other.device).unwrap(), &elsewhere));
        });
    });
}
