//! The verdict and the page's data, through the crate's public interface.

mod comparison;
mod logs;
mod page;
#[allow(dead_code)]
#[path = "../../../ebbpool-trace/tests/common/profiler.rs"]
mod profiler;
#[allow(dead_code)]
#[path = "../../../ebbpool-trace/tests/common/python.rs"]
mod python;
mod snapshots;
mod verdict;
