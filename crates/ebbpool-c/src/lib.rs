//! Links the functions of `ebbpool-capi` into `libebbpool.so` and `libebbpool.a`.

pub use ebbpool_capi::*;
