//! Living beside graph captures: asking about them, tying memory to their graphs, and not ending them by accident.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use super::Cuda;
use super::api::{self, Api, Opaque};
use crate::backend::{CaptureId, RawStream};
use crate::error::{Error, Result};

/// Restores the thread's capture mode when dropped.
pub(super) struct Relaxed(&'static Api, Option<c_int>);

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a mode that the driver gave.
        self.1.as_mut().map(|mode| unsafe { (self.0.cuThreadExchangeStreamCaptureMode)(mode) });
    }
}

impl Cuda {
    /// In the default mode, a query, a wait or an allocation on any thread ends a capture, whatever it is about.
    /// CUDA does not list those calls, so every call that takes or gives back memory is relaxed too.
    pub(super) fn relax(&self) -> Relaxed {
        let mut mode = api::CAPTURE_RELAXED;
        // SAFETY: the pointer is to a local.
        let mut exchange = || unsafe { (self.api.cuThreadExchangeStreamCaptureMode)(&mut mode) } == api::SUCCESS;
        let exchanged = exchange() || self.enter().is_ok_and(|_entered| exchange());
        Relaxed(self.api, exchanged.then_some(mode))
    }

    /// Any use of the legacy default stream ends a capture on a blocking stream. This question fails then, harmlessly.
    pub(super) fn check_legacy(&self, stream: RawStream) -> Result<()> {
        if !stream.is_legacy() {
            return Ok(());
        }
        // SAFETY: the pointer is to a temporary.
        unsafe { call_in_context!(self, cuStreamIsCapturing(stream.0, &mut 0)) }
    }

    /// The capture that `stream` is in, and its graph unless it has already failed.
    pub(super) fn capture(&self, stream: RawStream) -> Result<Option<(CaptureId, Option<Opaque>)>> {
        let (mut status, mut id, mut graph) = (0, 0, 0);
        if !stream.is_legacy() {
            // SAFETY: a `RawStream` is alive, and the pointers are to locals or are optional.
            unsafe {
                call_in_context!(
                    self,
                    cuStreamGetCaptureInfo_v2(stream.0, &mut status, &mut id, &mut graph, null_mut(), null_mut())
                )
            }?;
        }
        Ok(match status {
            0 => None,
            api::CAPTURE_ACTIVE => Some((CaptureId(id), Some(graph))),
            _ => Some((CaptureId::LOST, None)),
        })
    }

    /// A capture that has failed makes no graph, and so keeps nothing.
    pub(super) fn retain_in_graph(&self, stream: RawStream, holder: Arc<()>) -> Result<()> {
        unsafe extern "C" fn release(holder: *const ()) {
            // SAFETY: the driver calls this once, with the count that it was given.
            drop(unsafe { Arc::from_raw(holder) });
        }
        let ended = || Error::InvalidArgument("the capture ended during a call on its stream".into());
        let Some(graph) = self.capture(stream)?.ok_or_else(ended)?.1 else { return Ok(()) };
        let (_entered, holder, mut object) = (self.enter()?, Arc::into_raw(holder), 0);
        // SAFETY: the object takes over the count, and the graph is alive while its stream captures.
        unsafe {
            call!(self.api, cuUserObjectCreate(&mut object, holder, release, 1, api::USER_OBJECT_NO_DESTRUCTOR_SYNC))
                .inspect_err(|_| release(holder))?;
            let retained = call!(self.api, cuGraphRetainUserObject(graph, object, 1, 0));
            retained.and(call!(self.api, cuUserObjectRelease(object, 1)))
        }
    }
}
