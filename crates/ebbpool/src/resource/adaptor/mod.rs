//! Resources that wrap another, to limit, watch or check it.
