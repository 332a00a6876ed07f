//! The `ebbpool` command.

// Rust's own start would ignore SIGPIPE and reopen closed descriptors, and `run` must pass on both as it got them.
#![no_main]

#[global_allocator]
static ALLOCATOR: ebbpool_cli::HostAllocator = ebbpool_cli::HostAllocator;

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    std::process::exit(ebbpool_cli::run(std::env::args_os().skip(1), None).into())
}
