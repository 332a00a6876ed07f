//! Calls that a pool refuses. A refused free hands the block back, still live.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ebbpool::sim::Sim;
use ebbpool::{Error, Fencing, Resource, Stream, source};

use crate::rig::{AnyStream, Kind, Rig};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    a_block_freed_to_the_wrong_pool_is_handed_back,
    a_stream_of_another_device_is_refused,
    an_alignment_above_the_largest_is_refused,
    the_per_thread_default_stream_cannot_be_attached,
);
cases!(on [cuda]: a_source_refuses_a_capturing_raw_stream_that_a_pool_serves);

fn a_block_freed_to_the_wrong_pool_is_handed_back(rig: &Rig) {
    for kind in Kind::ALL {
        let (right, wrong, stream) = (rig.pool(), rig.pool(), rig.stream_of(kind));
        // The two pools have the same history, so nothing but its origin tells the blocks apart.
        let (mut filled, twin) = (rig.filled(&right, KIB, &stream), rig.filled(&wrong, KIB, &stream));
        let refused = wrong.free(filled.block, &stream).unwrap_err();
        assert!(matches!(refused.error(), Error::InvalidArgument(why) if why.contains("another pool")), "{refused}");
        filled.block = refused.into_block();
        assert!(rig.is_intact(&filled, &stream) && rig.is_intact(&twin, &stream));
        right.free(filled.block, &stream).unwrap();
        assert_eq!((right.stats().live_bytes, wrong.stats().live_bytes), (0, KIB));
    }
}

fn a_stream_of_another_device_is_refused(rig: &Rig) {
    let is_refusal = |error: &Error| matches!(error, Error::InvalidArgument(why) if why.contains("another device"));
    let (pool, stream, elsewhere) = (rig.pool(), rig.stream(), Sim::new(GIB).device());
    for kind in Kind::ALL {
        let foreign = AnyStream::new(&elsewhere, kind);
        let block = pool.allocate(KIB, &stream).unwrap();
        assert!(is_refusal(&pool.allocate(KIB, &foreign).unwrap_err()));
        assert!(is_refusal(&stream.wait_for(&foreign).unwrap_err()));
        let refused = pool.free(block, &foreign).unwrap_err();
        assert!(is_refusal(refused.error()));
        assert_eq!(pool.stats().live_bytes, KIB);
        pool.free(refused.into_block(), &stream).unwrap();
    }
}

fn an_alignment_above_the_largest_is_refused(rig: &Rig) {
    for align in [2 * GIB, 1 << 63] {
        assert!(matches!(rig.pool().allocate_aligned(KIB, align, &rig.stream()), Err(Error::InvalidArgument(_))));
    }
}

fn the_per_thread_default_stream_cannot_be_attached(rig: &Rig) {
    // SAFETY: that stream always exists, and captures nothing.
    let attached = unsafe { Stream::attach(&rig.device, 2, Fencing::Lazy) };
    assert!(matches!(attached, Err(Error::InvalidArgument(_))));
}

fn a_source_refuses_a_capturing_raw_stream_that_a_pool_serves(rig: &Rig) {
    let owner = CudaContext::new(0).unwrap().new_stream().unwrap();
    // SAFETY: the owner outlives it.
    let (pool, stream) = (rig.pool(), unsafe { Stream::raw(&rig.device, owner.cu_stream() as usize) });
    let source = source::Cuda::new(&rig.device).unwrap();
    let spare = source.allocate(4 * MIB, &stream).unwrap();

    owner.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    let (allocated, freed) = (source.allocate(KIB, &stream), source.free(spare, &stream));
    let written = rig.filled(&pool, 4 * MIB, &stream);
    let graph = owner.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);

    assert!(matches!(&allocated, Err(Error::Unavailable(why)) if why.contains("capturing")), "{allocated:?}");
    source.free(freed.unwrap_err().into_block(), &stream).unwrap();
    let graph = graph.unwrap().unwrap();
    assert!(!rig.is_intact(&written, &stream), "the kernel ran instead of being captured");
    graph.launch().unwrap();
    assert!(rig.is_intact(&written, &stream));
}
