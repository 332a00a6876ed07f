//! Resources that compose: the trait, the sources at the bottom of a stack, and the adaptors above them.
//! Knows nothing of the pool, which is a resource and may draw on one.

pub mod adaptor;
mod block;
mod interface;
mod passing;
pub mod source;

pub use adaptor::logging::row::{HEADER as LOG_HEADER, Row as LogRow};
pub(crate) use block::{ADDRESS_BITS, ADDRESS_MASK, ResourceId, check_align};
pub use block::{Block, FreeError};
pub use interface::{After, Resource, Trimmed, Wait};
pub(crate) use passing::{How, passes_frees_on};
