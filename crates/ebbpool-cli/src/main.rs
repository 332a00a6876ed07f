//! The `ebbpool` command.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: ebbpool_cli::HostAllocator = ebbpool_cli::HostAllocator;

fn main() -> ExitCode {
    ebbpool_cli::run(std::env::args_os().skip(1)).into()
}
