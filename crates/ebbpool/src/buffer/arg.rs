//! Borrowed elements, bound to a stream, behind cudarc's traits.
//!
//! Those traits cannot return an error, and an address that is not ordered must not get out. So what can be checked early
//! is checked when an argument is made, and any later failure is a panic.

use std::fmt;
use std::sync::Arc;

use ::cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop, result,
};
use bytemuck::Pod;

use super::region::Region;
use super::uses::Access;
use crate::base::{Error, Result};
use crate::stream::Stream;

/// Elements for cudarc to read. Pass `&arg`.
///
/// Copies and libraries may use it on any stream of the same context, though another than its own costs a wait for the
/// whole device. A launch does not tell its arguments its stream, so it must be on the one that this was made for.
///
/// # Panics
/// cudarc's call panics if its stream cannot be ordered after the buffer's earlier uses: it is in another context, another
/// is current on the thread, it is capturing a graph, or the driver fails.
pub struct Arg<'a, T> {
    region: Region<'a, T>,
    ours: &'a Stream,
    theirs: &'a Arc<CudaStream>,
}

/// Elements for cudarc to write, under the rules of [`Arg`]. Pass `&mut arg`.
pub struct ArgMut<'a, T>(Arg<'a, T>);

impl<'a, T: Pod> Arg<'a, T> {
    pub(crate) fn new(region: Region<'a, T>, stream: &'a Stream) -> Result<Self> {
        let why = "cudarc does not know this stream: make it with `Stream::from_cudarc`";
        let theirs = stream.keep_alive().and_then(|keeper| keeper.downcast_ref());
        let theirs = theirs.ok_or_else(|| Error::InvalidArgument(why.into()))?;
        region.enter(stream, Access::Read).map(|_| Self { region, ours: stream, theirs })
    }

    fn try_enter(&self, stream: &CudaStream, access: Access) -> Result<u64> {
        let (device, context) = (self.ours.device(), self.theirs.context());
        device.process().check()?;
        // For a copy to another context, cudarc asks on our stream and then reads on its own. Only this gives that away.
        let current = result::ctx::get_current().map_err(|error| Error::Other(Arc::new(error)))?;
        if stream.context() != context || current.is_some_and(|current| current != context.cu_ctx()) {
            let why = format!("the call is made in another context than the buffer's, on {}", device.name());
            return Err(Error::InvalidArgument(why));
        }
        if stream == &**self.theirs {
            return self.region.enter(self.ours, access);
        }
        // SAFETY: it is borrowed for this call, and a buffer never touches a raw stream afterwards.
        let other = unsafe { Stream::raw(device, stream.cu_stream() as usize) };
        // Each use has to ask whether it is capturing.
        device.driver().identify(other.driver_stream())?;
        self.region.enter(&other, access)
    }

    /// The buffer notes the stream, so there is nothing to record afterwards.
    fn enter(&self, stream: &CudaStream, access: Access) -> (u64, SyncOnDrop<'a>) {
        let address = self.try_enter(stream, access);
        (address.unwrap_or_else(|error| panic!("cudarc cannot use this buffer: {error}")), SyncOnDrop::Sync(None))
    }

    /// The launch makes its own context current, so the thread's does not matter yet.
    fn for_launch(&self, access: Access) -> &u64 {
        self.region.enter(self.ours, access).unwrap_or_else(|error| panic!("cudarc cannot use this buffer: {error}"));
        &self.region.address
    }
}

impl<'a, T: Pod> ArgMut<'a, T> {
    pub(crate) fn new(region: Region<'a, T>, stream: &'a Stream) -> Result<Self> {
        let arg = Arg::new(region, stream)?;
        region.enter(stream, Access::Write).map(|_| Self(arg))
    }
}

impl<T> DeviceSlice<T> for Arg<'_, T> {
    fn len(&self) -> usize {
        self.region.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.theirs
    }
}

impl<T> DeviceSlice<T> for ArgMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.theirs
    }
}

impl<T: Pod> DevicePtr<T> for Arg<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.enter(stream, Access::Read)
    }
}

impl<T: Pod> DevicePtr<T> for ArgMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.enter(stream, Access::Read)
    }
}

impl<T: Pod> DevicePtrMut<T> for ArgMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.enter(stream, Access::Write)
    }
}

// SAFETY: it pushes a device address, which is borrowed for as long as the launch's arguments are.
unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<&'b Arg<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, arg: &'b Arg<'_, T>) -> &mut Self {
        self.arg(arg.for_launch(Access::Read))
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<&'b mut ArgMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, arg: &'b mut ArgMut<'_, T>) -> &mut Self {
        self.arg(arg.0.for_launch(Access::Write))
    }
}

impl<T: Pod> fmt::Debug for Arg<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region.describe("Arg", f)
    }
}

impl<T: Pod> fmt::Debug for ArgMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.region.describe("ArgMut", f)
    }
}
