//! Resources that wrap another, to limit, watch or check it.

mod prefetch;

pub use prefetch::Prefetch;
