//! Buffers in cudarc's calls. The example covers launches and cuBLAS.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::{CudaContext, CudaStream, result};
use ebbpool::{Device, Error, Fencing, Stream};

use crate::rig::Rig;
use crate::{ALL, ROOM, assert_all, assert_invalid};

cases!(on [sim, host, cuda]: an_argument_needs_a_stream_from_cudarc);
cases!(on [cuda]:
    cudarc_reads_and_writes_slices_and_references,
    a_stream_from_cudarc_is_kept_alive_and_is_warm,
    work_on_another_of_cudarcs_streams_comes_before_reuse,
    another_context_is_refused,
    a_capturing_stream_is_refused,
);

fn streams(rig: &Rig) -> (Arc<CudaStream>, Stream) {
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    (theirs.clone(), Stream::from_cudarc(&rig.device, theirs, Fencing::Lazy).unwrap())
}

#[track_caller]
fn assert_panics<T>(work: impl FnOnce() -> T, cause: &str) {
    let panic = catch_unwind(AssertUnwindSafe(work)).err().expect("a panic");
    assert!(panic.downcast_ref::<String>().is_some_and(|why| why.contains(cause)));
}

fn an_argument_needs_a_stream_from_cudarc(rig: &Rig) {
    let s = &rig.stream();
    let mut buffer = rig.pool().zeroed::<u8>(1, s).unwrap();
    assert_invalid(buffer.arg(s), "from_cudarc");
    assert_invalid(buffer.arg_mut(s), "from_cudarc");
}

fn cudarc_reads_and_writes_slices_and_references(rig: &Rig) {
    let (pool, (theirs, s)) = (rig.pool(), streams(rig));
    let mut buffer = pool.from_host(&[1, 2, 3, 4], &s).unwrap();
    let shared = pool.from_host(&[7, 8], &s).unwrap().into_shared().view(1..).unwrap();
    theirs.memset_zeros(&mut buffer.slice_mut(1..2).unwrap().arg_mut(&s).unwrap()).unwrap();
    theirs.memcpy_dtod(&shared.arg(&s).unwrap(), &mut buffer.slice_mut(3..).unwrap().arg_mut(&s).unwrap()).unwrap();
    assert_eq!(theirs.clone_dtoh(&buffer.arg(&s).unwrap()).unwrap(), [1, 0, 3, 8]);
}

fn a_stream_from_cudarc_is_kept_alive_and_is_warm(rig: &Rig) {
    let (pool, (theirs, s)) = (rig.pool(), streams(rig));
    let weak = Arc::downgrade(&theirs);
    drop((theirs, pool.buffer::<u8>(8, &s).unwrap()));
    let (calls, buffer) = (pool.stats().driver_calls, pool.zeroed::<u8>(8, &s).unwrap());
    assert_eq!(pool.stats().driver_calls, calls);
    drop(s);
    assert_eq!(weak.strong_count(), 1);
    drop(buffer);
    assert_eq!(weak.strong_count(), 0);
}

fn work_on_another_of_cudarcs_streams_comes_before_reuse(rig: &Rig) {
    let (pool, (_, s), (other, other_as_ours)) = (rig.pool_within(ROOM), streams(rig), streams(rig));
    let mut buffer = pool.buffer::<u8>(ALL, &s).unwrap();
    rig.delay(&other_as_ours);
    other.memset_zeros(&mut buffer.arg_mut(&s).unwrap()).unwrap();
    drop(buffer);
    let mut next = pool.buffer(ALL, &s).unwrap();
    next.fill(1, &s).unwrap();
    other.synchronize().unwrap();
    assert_all(next.to_vec(&s), 1);
}

fn another_context_is_refused(rig: &Rig) {
    let (theirs, s) = streams(rig);
    let mut buffer = rig.pool().zeroed::<u8>(8, &s).unwrap();
    assert_invalid(Stream::from_cudarc(&Device::host().unwrap(), theirs.clone(), Fencing::Lazy), "not this device");
    assert_invalid(Stream::from_cudarc(&rig.device, theirs.context().per_thread_stream(), Fencing::Lazy), "per-thread");
    {
        let foreign = CudaContext::new_non_primary(0, 0).unwrap().new_stream().unwrap();
        let mut slice = foreign.alloc_zeros::<u8>(8).unwrap();
        assert_invalid(Stream::from_cudarc(&rig.device, foreign.clone(), Fencing::Lazy), "not a primary");
        assert_panics(|| foreign.memset_zeros(&mut buffer.arg_mut(&s).unwrap()), "another context");
        assert_panics(|| foreign.memcpy_dtod(&buffer.arg(&s).unwrap(), &mut slice), "another context");
    }
    theirs.context().bind_to_thread().unwrap();
}

fn a_capturing_stream_is_refused(rig: &Rig) {
    let ((theirs, s), elsewhere) = (streams(rig), rig.stream());
    let (mut buffer, mut other) = (rig.pool().zeroed::<u8>(8, &s).unwrap(), rig.pool().zeroed::<u8>(8, &s).unwrap());
    let mut arg = other.arg_mut(&s).unwrap();
    theirs.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    for stream in [&s, &elsewhere] {
        assert!(matches!(buffer.fill(1, stream), Err(Error::Unavailable(why)) if why.contains("capturing")));
    }
    assert_panics(|| theirs.memset_zeros(&mut arg), "capturing");
    // SAFETY: the stream is alive, and the graph is ours.
    unsafe { result::graph::destroy(result::stream::end_capture(theirs.cu_stream()).unwrap()) }.unwrap();
    assert_all(buffer.to_vec(&s), 0);
}
