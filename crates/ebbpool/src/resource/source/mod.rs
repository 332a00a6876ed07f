//! Resources that take memory straight from the driver, the system or your own code.
