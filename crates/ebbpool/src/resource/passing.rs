//! Passing a free on to another resource just as it came.
//!
//! The trait's own `free_after` makes a stream wait, and fails beside a capture. A pool below does neither.

use super::{After, Resource};
use crate::resource::{Block, FreeError};
use crate::stream::Stream;

/// What a free is ordered after.
#[derive(Clone, Copy)]
pub(crate) struct How<'a> {
    pub stream: &'a Stream,
    pub others: Option<After<'a>>,
}

impl How<'_> {
    #[inline]
    pub fn on<R: Resource + ?Sized>(self, resource: &R, block: Block) -> Result<(), FreeError> {
        match self.others {
            None => resource.free(block, self.stream),
            Some(others) => resource.free_after(block, self.stream, others),
        }
    }
}

/// Writes a resource's `free` and `free_after` from one body, which is given a [`How`].
macro_rules! passes_frees_on {
    (|$me:ident, $block:ident, $how:ident| $body:block) => {
        fn free(&$me, $block: Block, stream: &Stream) -> Result<(), FreeError> {
            let $how = $crate::resource::How { stream, others: None };
            $body
        }

        fn free_after(&$me, $block: Block, stream: &Stream, others: $crate::resource::After<'_>) -> Result<(), FreeError> {
            let $how = $crate::resource::How { stream, others: Some(others) };
            $body
        }
    };
}

pub(crate) use passes_frees_on;
