//! Buffers as arguments of cudarc's kernel launches, copies and libraries.
//!
//! Make a [`Stream`] with [`Stream::from_cudarc`]. Then `arg(&stream)` on a buffer, a slice or a shared reference gives an
//! [`Arg`], and `arg_mut(&stream)` an [`ArgMut`]. They go wherever a `CudaSlice` is borrowed.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use ebbpool::{Device, Fencing, Pool, Stream};
//!
//! let (device, theirs) = (Device::cuda(0)?, CudaContext::new(0)?.new_stream()?);
//! let stream = Stream::from_cudarc(&device, theirs.clone(), Fencing::Lazy)?;
//! let mut buffer = Pool::new(&device)?.from_host(&[1, 2, 3], &stream)?;
//! theirs.memset_zeros(&mut buffer.slice_mut(1..)?.arg_mut(&stream)?)?;
//! assert_eq!(theirs.clone_dtoh(&buffer.arg(&stream)?)?, [1, 0, 0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::Arc;

pub use crate::buffer::arg::{Arg, ArgMut};
use ::cudarc::driver::CudaStream;

use crate::base::{Error, Result};
use crate::driver::{Backend, Device};
use crate::stream::{Fencing, Stream};

impl Stream {
    /// Uses one of cudarc's streams at full speed, and keeps it alive. It must be in `device`'s primary context, as those
    /// of `CudaContext::new` are, and must not be the per-thread one.
    ///
    /// While it captures a graph, buffers refuse it, and a pool that has to fence it makes the capture fail. Do not begin
    /// a capture while another thread uses buffers on it.
    pub fn from_cudarc(device: &Device, stream: Arc<CudaStream>, fencing: Fencing) -> Result<Self> {
        let (context, ordinal) = (stream.context(), stream.context().ordinal());
        let why = if !context.is_primary() {
            "the stream's context is not a primary one: make it with `CudaContext::new`".into()
        } else if device.backend() != Backend::Cuda || *device != Device::cuda(ordinal as u32)? {
            format!("the stream belongs to GPU {ordinal}, which is not this device ({})", device.name())
        } else {
            // SAFETY: it is a stream of `device`, and lives as long as that clone.
            return unsafe { Self::attach_kept(device, stream.cu_stream() as usize, fencing, Some(Arc::new(stream))) };
        };
        Err(Error::InvalidArgument(why))
    }
}
