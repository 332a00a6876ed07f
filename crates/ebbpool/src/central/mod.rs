//! What the streams share: the free memory that is in no arena, and the ways in which memory moves between the two.

mod demand;
mod free_list;
mod retired;
pub(crate) mod steal;
pub(crate) mod transfer;

pub(crate) use demand::Demand;
pub(crate) use free_list::{Batch, CentralFreeList, RangeFilter};
pub(crate) use retired::RetiredAliases;
