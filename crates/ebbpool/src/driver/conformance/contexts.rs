//! The rows that only the real driver can run: other contexts, blocking streams and running kernels.
//!
//! All other rows run with no context current.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use ::cudarc::driver::CudaContext;
use ::cudarc::driver::sys::{self, CUcontext};
use ebbpool_kernels::Kernels;

use super::Row;
use super::Rule::{Accepted, Refused};
use super::bench::{Bench, LEGACY, PER_THREAD};
use crate::base::{Error, Result};
use crate::driver::{Await, RawStream};
use crate::stream::{Fencing, Stream};

/// Runs its function when dropped, so that a row that panics leaves the thread as it was.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn current() -> CUcontext {
    let mut context = null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
    context
}

pub fn in_primary<T>(calls: impl FnOnce() -> T) -> T {
    static PRIMARY: OnceLock<Arc<CudaContext>> = OnceLock::new();
    // Opening it makes it current, so another thread does that.
    let primary = PRIMARY.get_or_init(|| std::thread::spawn(|| CudaContext::new(0).unwrap()).join().unwrap());
    // SAFETY: the context is retained for good, and what is pushed is popped.
    unsafe {
        sys::cuCtxPushCurrent_v2(primary.cu_ctx()).result().unwrap();
        let _pop = Finally(|| _ = sys::cuCtxPopCurrent_v2(&mut null_mut()));
        calls()
    }
}

/// With a new context of the same device current.
fn in_another<T>(calls: impl FnOnce() -> T) -> T {
    let mut context = null_mut();
    // SAFETY: the pointer is to a local. Creating the context pushes it, and destroying it pops it.
    unsafe {
        sys::cuCtxCreate_v4(&mut context, null_mut(), 0, 0).result().unwrap();
        let _destroy = Finally(|| _ = sys::cuCtxDestroy_v2(context));
        calls()
    }
}

/// With a new blocking stream of the current context.
fn with_stream<T>(calls: impl FnOnce(RawStream) -> T) -> T {
    let mut stream = null_mut();
    // SAFETY: the pointer is to a local, and the stream is destroyed after its last use.
    unsafe {
        sys::cuStreamCreate(&mut stream, 0).result().unwrap();
        let _destroy = Finally(|| _ = sys::cuStreamDestroy_v2(stream));
        calls(RawStream(stream as usize))
    }
}

fn kernels() -> &'static Kernels {
    static KERNELS: OnceLock<Kernels> = OnceLock::new();
    KERNELS.get_or_init(|| Kernels::load(0).unwrap())
}

/// Expects that `stream` is not idle while a kernel runs on `busy`.
fn is_held_up(b: &Bench, stream: RawStream, busy: RawStream) -> Result<()> {
    // SAFETY: a `RawStream` is alive.
    let _gate = unsafe { kernels().gate(busy.0) }.unwrap();
    b.is_idle(stream).map(|idle| assert!(!idle))
}

pub const ROWS: &[Row] = &[
    ("no context is left current", Accepted, |b| b.fill(b.usable(), LEGACY).map(|()| assert!(current().is_null()))),
    ("the legacy stream is not idle while a blocking one is busy", Accepted, |b| {
        in_primary(|| with_stream(|stream| is_held_up(b, LEGACY, stream)))
    }),
    ("a blocking stream is not idle while the legacy one is busy", Accepted, |b| {
        in_primary(|| with_stream(|stream| is_held_up(b, stream, LEGACY)))
    }),
    ("the per-thread stream is not idle while the legacy one is busy", Accepted, |b| is_held_up(b, PER_THREAD, LEGACY)),
    ("a stream is not idle while it is busy", Accepted, |b| is_held_up(b, b.first, b.first)),
    ("an event behind the device waits for a destroyed stream", Accepted, |b| {
        let (kernels, stream) = (kernels(), b.create_stream()?);
        // SAFETY: the stream is new, and is not used once it is destroyed.
        let _gate = unsafe { (kernels.gate(stream.0).unwrap(), b.destroy_stream(stream)?) };
        match b.record_device(&b.event) {
            Err(Error::Unavailable(_)) => Ok(()),
            recorded => recorded.and_then(|()| b.has_passed(&b.event)).map(|passed| assert!(!passed)),
        }
    }),
    ("work while another context is current, which it stays", Accepted, |b| {
        in_another(|| {
            let theirs = current();
            for stream in [b.first, LEGACY] {
                b.fill(b.usable(), stream)?;
                b.record(&b.event, stream)?;
                b.wait(b.second, &b.event)?;
                b.synchronize(Await::Stream(b.second))?;
                assert!(b.has_passed(&b.event)? && b.is_idle(b.second)?);
            }
            assert_eq!(current(), theirs);
            Ok(())
        })
    }),
    ("record on a stream of another context", Refused, |b| {
        in_another(|| with_stream(|stream| b.record(&b.event, stream)))
    }),
    ("attach a stream of another context", Refused, |b| {
        // SAFETY: the stream outlives the result.
        let attach = |stream: RawStream| unsafe { Stream::attach(&b.device, stream.0, Fencing::Lazy) }.map(drop);
        in_another(|| with_stream(attach))
            .inspect_err(|error| assert!(error.to_string().contains("primary"), "{error}"))
    }),
];
