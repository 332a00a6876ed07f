//! The CUDA backend.
//!
//! Every call acts on the device's primary context, the one that the runtime API and the frameworks use,
//! and leaves the calling thread's current context as it found it.

mod api;

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use api::{Api, CONTEXT_IS_DESTROYED, INVALID_CONTEXT, Missing, Opaque, Properties, SUCCESS};
use sharing::most_that_work;

use super::{CaptureId, Driver, Handle, RawStream};
use crate::base::{Error, Mutex, Range, RangeSet, Result, locked};

/// The page size of a GPU that has no virtual memory management, and so cannot be asked.
const NOMINAL_PAGE: usize = 2 << 20;

/// How long an event on an idle stream is given to pass. If it takes longer, the caller only records a fence.
const IDLE_EVENT_TIME: Duration = Duration::from_micros(100);

/// Calls the driver and checks its status. Expands to an unsafe call.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}

/// As `call!`, in the device's context.
macro_rules! call_in_context {
    ($cuda:expr, $name:ident($($argument:expr),*)) => {
        $cuda.enter().and_then(|_entered| call!($cuda.api, $name($($argument),*)))
    };
}

/// As `call_in_context!`, for a call that gives back pages or addresses. They are the device's, and outlive a reset.
macro_rules! call_even_after_reset {
    ($cuda:expr, $name:ident($($argument:expr),*)) => {
        match $cuda.context_is_gone() {
            true => call!($cuda.api, $name($($argument),*)),
            false => call_in_context!($cuda, $name($($argument),*)),
        }
    };
}

/// As `call_in_context!`, for a call whose `$stream` names the context. Switching to it can cost as
/// much as the call, so that is done only for a default stream, or if the driver insists.
macro_rules! call_on_stream {
    ($cuda:expr, $stream:expr, $name:ident($($argument:expr),*)) => {
        match (!$stream.is_default() && !$cuda.context_is_gone()).then(|| ($cuda.api.$name)($($argument),*)) {
            None | Some(api::INVALID_CONTEXT) => call_in_context!($cuda, $name($($argument),*)),
            Some(status) => $cuda.api.check(stringify!($name), status),
        }
    };
}

// After the macros, which they use.
mod driver;
mod plain;
mod sharing;

pub(crate) struct Cuda {
    api: &'static Api,
    device: c_int,
    /// Retained for the life of the process: at exit the driver may be gone before we are.
    context: Opaque,
    context_id: u64,
    has_pages: bool,
    /// What a shareable handle is created with, once that has been tried out.
    shared: OnceLock<Properties>,
    /// The system memory that we have handed out, of which the driver knows nothing.
    pageable: Mutex<RangeSet>,
    name: String,
    page: u64,
}

/// Restores the thread's context when dropped.
struct Entered(Option<&'static Api>);

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(api) = self.0 {
            // SAFETY: pops what `enter` pushed on this thread.
            unsafe { (api.cuCtxPopCurrent_v2)(&mut 0) };
        }
    }
}

/// Restores the thread's capture mode when dropped.
struct Relaxed(&'static Api, Option<c_int>);

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a mode that the driver gave.
        self.1.as_mut().map(|mode| unsafe { (self.0.cuThreadExchangeStreamCaptureMode)(mode) });
    }
}

/// Whether this machine has no driver or no device at all, as opposed to one that fails.
pub(crate) fn is_absent() -> bool {
    matches!(Api::get(), Err(Missing::NoGpu(_)))
}

/// The device of the thread's context. A `CUdevice` is its ordinal.
pub(crate) fn current_ordinal() -> Option<u32> {
    let (api, mut device) = (Api::get().ok()?, 0);
    // SAFETY: the pointer is to a local.
    (unsafe { (api.cuCtxGetDevice)(&mut device) } == api::SUCCESS).then_some(device as u32)
}

/// Whether some other GPU cannot be given access to the memory of GPU `ordinal`. It starts no context.
pub(crate) fn has_isolated_peer(ordinal: u32) -> bool {
    let (Ok(api), mut count) = (Api::get(), 0) else { return false };
    let can_access = |peer| {
        let mut can = 0;
        // SAFETY: the pointer is to a local.
        unsafe { (api.cuDeviceCanAccessPeer)(&mut can, peer, ordinal as c_int) == api::SUCCESS && can != 0 }
    };
    // SAFETY: the pointer is to a local.
    unsafe { (api.cuDeviceGetCount)(&mut count) };
    (0..count).any(|peer| peer != ordinal as c_int && !can_access(peer))
}

impl Cuda {
    pub fn open(ordinal: u32) -> Result<Self> {
        let api = Api::get().map_err(|missing| match missing {
            Missing::NoGpu(why) => Error::Unavailable(format!("no GPU: {why}. The host backend needs none")),
            Missing::Broken(error) => error,
        })?;
        let (mut count, mut device, mut context, mut page) = (0, 0, 0, NOMINAL_PAGE);
        let (mut name, mut context_id) = ([0u8; 256], 0);
        // SAFETY: every pointer is to a local of the type that the driver writes, and `name` keeps its last 0.
        unsafe {
            call!(api, cuDeviceGetCount(&mut count))?;
            if ordinal >= count as u32 {
                return Err(Error::Unavailable(format!(
                    "there is no GPU {ordinal}: the driver shows {count}, numbered from 0"
                )));
            }
            call!(api, cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            call!(api, cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(api, cuCtxGetId(context, &mut context_id))?;
        }
        let (has_pages, plain) = (api.supports(device, api::ATTRIBUTE_VIRTUAL_MEMORY), Properties::on(device));
        if has_pages {
            // SAFETY: the pointers are to locals.
            unsafe { call!(api, cuMemGetAllocationGranularity(&mut page, &plain, api::GRANULARITY_MINIMUM)) }?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let (shared, pageable) = Default::default();
        Ok(Self { api, device, context, context_id, has_pages, shared, pageable, name, page: page as u64 })
    }

    pub fn name_and_page(&self) -> (String, u64) {
        (self.name.clone(), self.page)
    }

    #[inline]
    fn enter(&self) -> Result<Entered> {
        self.check_context()?;
        self.enter_context(self.context)
    }

    /// Makes a retained context current.
    #[inline]
    fn enter_context(&self, context: Opaque) -> Result<Entered> {
        let mut current = 0;
        // SAFETY: the pointer is to a local, and the context is retained.
        unsafe {
            call!(self.api, cuCtxGetCurrent(&mut current))?;
            if current == context {
                return Ok(Entered(None));
            }
            call!(self.api, cuCtxPushCurrent_v2(context))?;
        }
        Ok(Entered(Some(self.api)))
    }

    fn is_pageable(&self, address: u64) -> bool {
        locked(&self.pageable).overlaps(Range::new(address, 1))
    }

    /// Whether an event recorded on `stream` now passes as quickly as on an idle one.
    fn passes_soon(&self, stream: RawStream) -> Result<bool> {
        let event = self.create_event()?;
        let passed = self.record(&event, stream).and_then(|()| self.passes_within(&event, IDLE_EVENT_TIME));
        self.destroy_event(event).and(passed)
    }

    fn create_with(&self, len: u64, properties: &Properties) -> Result<Handle> {
        let mut id = 0;
        // SAFETY: the pointers are to a local and to a whole descriptor.
        unsafe { call_in_context!(self, cuMemCreate(&mut id, len as usize, properties, 0)) }?;
        Ok(Handle { id, len })
    }

    /// In the default mode, a query, a wait or an allocation on any thread ends a capture, whatever it is about.
    /// CUDA does not list those calls, so every call that takes or gives back memory is relaxed too.
    fn relax(&self) -> Relaxed {
        let mut mode = api::CAPTURE_RELAXED;
        // SAFETY: the pointer is to a local.
        let mut exchange = || unsafe { (self.api.cuThreadExchangeStreamCaptureMode)(&mut mode) } == api::SUCCESS;
        let exchanged = exchange() || self.enter().is_ok_and(|_entered| exchange());
        Relaxed(self.api, exchanged.then_some(mode))
    }

    /// Any use of the legacy default stream ends a capture on a blocking stream. This question fails then, harmlessly.
    fn check_legacy(&self, stream: RawStream) -> Result<()> {
        if !stream.is_legacy() {
            return Ok(());
        }
        // SAFETY: the pointer is to a temporary.
        unsafe { call_in_context!(self, cuStreamIsCapturing(stream.0, &mut 0)) }
    }

    /// The capture that `stream` is in, and its graph unless it has already failed.
    fn capture(&self, stream: RawStream) -> Result<Option<(CaptureId, Option<Opaque>)>> {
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
    fn retain_in_graph(&self, stream: RawStream, holder: Arc<()>) -> Result<()> {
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

    /// A reset of the primary context destroys every stream and event, and the driver may crash on one that is gone. The
    /// next context has the same address but another id. So the id is checked before each call that could name either.
    #[inline]
    fn context_is_gone(&self) -> bool {
        let mut id = 0;
        // SAFETY: the pointer is to a local, and a primary context keeps its address through a reset.
        match unsafe { (self.api.cuCtxGetId)(self.context, &mut id) } {
            SUCCESS => id != self.context_id,
            // Any other failure is for the call that follows to report.
            status => matches!(status, CONTEXT_IS_DESTROYED | INVALID_CONTEXT),
        }
    }

    #[inline]
    fn check_context(&self) -> Result<()> {
        let why = "the GPU's context has been reset, and its pools and streams ended with it: \
                   open the device again, and make new ones";
        if self.context_is_gone() { Err(Error::Unavailable(why.into())) } else { Ok(()) }
    }

    /// What to create a shareable handle with.
    fn shared(&self) -> Result<&Properties> {
        if let Some(shared) = self.shared.get() {
            return Ok(shared);
        }
        let supports = |attribute| self.api.supports(self.device, attribute);
        let offered = [api::ATTRIBUTE_FILE_DESCRIPTORS, api::ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY].map(supports);
        let with = |[export, rdma]: [bool; 2]| Properties::on(self.device).shared(export, rdma);
        let flags = most_that_work(offered, |flags| self.try_out(&with(flags)))?;
        Ok(self.shared.get_or_init(|| with(flags)))
    }

    /// Makes one page usable, and gives it back.
    fn try_out(&self, properties: &Properties) -> Result<()> {
        let range = self.reserve(self.page)?;
        // SAFETY: the addresses and the handle are ours alone, and no work uses them. What the driver will not take
        // back says nothing about the flags.
        unsafe {
            let granted = self.create_with(self.page, properties).and_then(|handle| {
                let granted = self.map(range.at, &handle).and_then(|()| {
                    let granted = self.grant(range, &[]);
                    let _ = self.unmap(range);
                    granted
                });
                let _ = self.release(&handle);
                granted
            });
            let _ = self.unreserve(range);
            granted
        }
    }

    fn require(&self, attribute: c_int, feature: &str) -> Result<()> {
        if self.api.supports(self.device, attribute) {
            return Ok(());
        }
        Err(Error::Unavailable(format!("this GPU ({}) has no {feature}: use source::Cuda instead", self.name)))
    }
}
