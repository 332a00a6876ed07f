//! What is built from pools: resources for blocks of known sizes, and each device's current resource.

mod binning;
mod current;
mod fixed_size;

pub use binning::Binning;
pub use current::{current_resource, reset_current_resource, set_current_resource};
pub use fixed_size::FixedSize;
