//! The `ebbpool` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    ebbpool_cli::run(std::env::args_os().skip(1)).into()
}
