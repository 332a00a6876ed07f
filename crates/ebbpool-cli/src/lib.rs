//! The `ebbpool` command as a library, so that other front ends can offer it too.
//!
//! It drives the pool through the public interface only, so its statistics are those that users get. The command is
//! stable, but this crate has no stable Rust interface.

#[doc(hidden)]
mod args;
mod bench;
mod control;
#[doc(hidden)]
mod failure;
mod host_memory;
mod input;
mod limit;
mod measure;
mod output;
mod progress;
mod replay;
#[doc(hidden)]
mod replayer;
mod report;
mod run;
mod settings;
#[doc(hidden)]
mod target;
mod top;
mod verify;

/// What the `measure` example shares with the command. It is no part of the interface, and may change at any time.
#[doc(hidden)]
pub mod internal {
    pub use crate::args::TargetArgs;
    pub use crate::bench::threads::throughput;
    pub use crate::failure::Failure;
    pub use crate::measure::median;
    pub use crate::replayer::{Replayer, Unwatched};
    pub use crate::target::Target;
}

use std::ffi::OsString;
use std::panic;

use clap::Parser;
use clap::error::{ContextKind, ContextValue};

use crate::args::{Args, Command};
use crate::failure::{DONE, Failure, OTHER, USAGE};
pub use crate::host_memory::HostAllocator;
pub use crate::run::PythonPackage;

/// Runs the command with these arguments, which do not include the program's name. The Python `package` offers it too.
///
/// Returns the exit status: 0 done, 1 out of memory, 2 bad input or usage, 3 anything else.
/// It ends the process only if the host runs out of memory under a [`HostAllocator`], and `run` replaces it.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString>>, package: Option<&PythonPackage>) -> u8 {
    // SAFETY: it sets no handler. A reader that has gone then gives an error, and no signal.
    let sigpipe = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    host_memory::exit_when_exhausted();
    let command = match Args::try_parse_from(args.into_iter().map(Into::<OsString>::into)) {
        Ok(args) => args.command,
        Err(mut error) => {
            if error.get(ContextKind::InvalidValue) == Some(&ContextValue::String(String::new())) {
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec!["expected one argument".into()]));
            }
            let _ = error.print();
            return if error.use_stderr() { USAGE } else { DONE };
        }
    };
    let outcome = panic::catch_unwind(|| match &command {
        Command::Replay(args) => replay::run(args),
        Command::Report(args) => report::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Top(args) => top::run(args),
        Command::Trim(args) => control::trim(args),
        Command::Limit(args) => control::limit(args),
        Command::Run(args) => run::run(args, package, sigpipe),
        Command::Check(_) => Err(Failure::NeedsPython("check")),
    });
    match outcome {
        Ok(Ok(())) => DONE,
        Ok(Err(failure)) => {
            output::remark("error", &failure);
            failure.status()
        }
        // The panic hook has already said why.
        Err(_) => OTHER,
    }
}
