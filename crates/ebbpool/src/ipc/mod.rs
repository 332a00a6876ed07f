//! Sharing memory with other processes, and taking their [requests](control). Knows nothing of blocks.
//!
//! The *exporter* keeps a reference to whatever owns the memory, and gives out an [`IpcHandle`] that names its socket and
//! the export. The *importer* asks there for a file descriptor of each physical handle, maps it, and closes the descriptor.
//! The reference lasts from the export until every importer has closed the memory or ended.

mod connection;
pub mod control;
mod exports;
mod handle;
mod import;
mod mapping;
mod message;
mod server;
mod socket;

pub(crate) use exports::{Owner, Pages};
pub use handle::IpcHandle;
pub use import::Import;
pub(crate) use import::Importer;
pub(crate) use server::{export, ranges_in_use};
pub use server::{ipc_cancel, ipc_collect};
