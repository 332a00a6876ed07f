//! Noticing that the primary context has been reset.
//!
//! A reset destroys every stream and event, and the driver may crash on one that is gone. The next context has the same
//! address but another id. So the id is checked before each call that could name a stream or an event.

use super::Cuda;
use super::api::{CONTEXT_IS_DESTROYED, INVALID_CONTEXT, SUCCESS};
use crate::error::{Error, Result};

impl Cuda {
    #[inline]
    pub(super) fn context_is_gone(&self) -> bool {
        let mut id = 0;
        // SAFETY: the pointer is to a local, and a primary context keeps its address through a reset.
        match unsafe { (self.api.cuCtxGetId)(self.context, &mut id) } {
            SUCCESS => id != self.context_id,
            // Any other failure is for the call that follows to report.
            status => matches!(status, CONTEXT_IS_DESTROYED | INVALID_CONTEXT),
        }
    }

    #[inline]
    pub(super) fn check_context(&self) -> Result<()> {
        let why = "the GPU's context has been reset, and its pools and streams ended with it: \
                   open the device again, and make new ones";
        if self.context_is_gone() { Err(Error::Unavailable(why.into())) } else { Ok(()) }
    }
}
