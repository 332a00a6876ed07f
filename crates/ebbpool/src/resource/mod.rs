//! Resources that compose: the trait, the sources at the bottom of a stack, and the adaptors above them.
//! Knows nothing of the pool, which is a resource and may draw on one.

pub mod adaptor;
mod interface;
mod passing;
pub mod source;

pub use adaptor::logging::row::{HEADER as LOG_HEADER, Row as LogRow};
pub use interface::{After, Resource, Trimmed, Wait};
pub(crate) use passing::{How, passes_frees_on};
