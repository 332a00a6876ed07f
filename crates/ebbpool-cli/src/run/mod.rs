//! `ebbpool run`. The process becomes the program, with variables that put each of its processes on the pool.
//!
//! The loader puts our library in front of the driver, and each Python finds the package's `sitecustomize` on its path.

mod cache;
mod options;
mod overwrites;
mod preload;
mod program;
mod python;
mod watcher;

use std::collections::BTreeSet;
use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{self, Command};

use ebbpool_run::outputs::{is_stream, log_of_child, tagged};
use ebbpool_run::stderr::{self, say};
use ebbpool_run::variables::{self, CUDA_MALLOC, DIRECTORY, FIRST_PROCESS, LIMIT, LOG, REPORT, SKIP, STATS};

pub use self::options::RunArgs;
use self::program::Program;
pub use self::python::PythonPackage;
use crate::failure::{Failure, Result};

/// Returns only if the program cannot be started. `sigpipe` is the disposition that the command was started with.
pub fn run(args: &RunArgs, package: Option<&PythonPackage>, sigpipe: libc::sighandler_t) -> Result<()> {
    stderr::remember();
    let program = program::find(&args.words, package).map_err(Failure::Input)?;
    let skipped = options::skipped(&args.skip, package).map_err(Failure::Input)?;
    let log = args.log.clone().or_else(inherited_log);
    overwrites::check(log.as_deref(), args.report.as_deref(), &program).map_err(Failure::Input)?;

    let mut command = program.command();
    match package {
        Some(package) => package.hook(&mut command, &skipped).map_err(Failure::Input)?,
        None if program.is_python() && variables::get(variables::VERSION).is_none() => {
            say("the hooks of PyTorch, CuPy and the other libraries come with the Python package: with it, use \
                 `python -m ebbpool run`");
        }
        None => {}
    }
    let is_asked = args.limit.is_some() || log.is_some() || args.report.is_some() || args.stats || args.cuda_malloc;
    intercept_driver(&mut command, &program, &skipped, is_asked, package.is_some())?;

    let cannot_start = |cause: &dyn std::fmt::Display| Failure::Start(format!("{}: {cause}", program.file().display()));
    pass_options(&mut command, args, log.as_deref(), &skipped).map_err(|error| cannot_start(&error))?;
    // SAFETY: `exec` runs this in this process, after it has set the disposition to the default.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGPIPE, sigpipe);
            Ok(())
        })
    };
    Err(match command.exec() {
        error if error.kind() == ErrorKind::NotFound => cannot_start(&"its interpreter does not exist"),
        error => cannot_start(&error),
    })
}

/// Preloads the library, or says what follows if it does not. `is_asked` is whether an option counts on the pool.
fn intercept_driver(
    command: &mut Command,
    program: &Program,
    skipped: &BTreeSet<String>,
    is_asked: bool,
    has_hooks: bool,
) -> Result<()> {
    preload::remove_outer(command);
    let is_hooked = has_hooks && program.is_python();
    let why = if skipped.contains("driver") {
        "the driver is skipped"
    } else if let Some(driver) = preload::find_driver() {
        return preload::add(command, &driver).or_else(|why| {
            if is_asked && !is_hooked {
                return Err(Failure::Start(format!("{} on the pool: {why}", program.file().display())));
            }
            say(format_args!("the driver's allocations are not on the pool: {why}"));
            Ok(())
        });
    } else {
        "there is no CUDA driver"
    };
    let file = program.file().display();
    match () {
        () if !is_asked || is_hooked => {}
        () if has_hooks => say(format_args!(
            "{why}, and {file} is not a Python program, so only the Python processes that it starts are on the pool"
        )),
        () => say(format_args!("{why}, so {file} is not on the pool")),
    }
    Ok(())
}

/// Whether an outer `ebbpool run` has another first process, whose log and page are not this one's to take.
fn is_child_of_run() -> bool {
    variables::first_process().is_some_and(|first| first != process::id())
}

fn inherited_log() -> Option<PathBuf> {
    let log = PathBuf::from(variables::get(LOG)?);
    if is_child_of_run() { log_of_child(&log) } else { Some(log) }
}

fn pass_options(
    command: &mut Command,
    args: &RunArgs,
    log: Option<&Path>,
    skipped: &BTreeSet<String>,
) -> io::Result<()> {
    command.env(FIRST_PROCESS, process::id().to_string());
    command.envs(args.limit.as_ref().map(|limit| (LIMIT, limit)));
    command.envs(args.stats.then_some((STATS, "1")));
    command.envs(args.cuda_malloc.then_some((CUDA_MALLOC, "1")));
    command.envs((!skipped.is_empty()).then(|| (SKIP, Vec::from_iter(skipped.iter().cloned()).join(","))));
    match log {
        Some(log) => command.env(LOG, path::absolute(log)?),
        None => command.env_remove(LOG),
    };
    if log.is_some_and(|log| !is_stream(log)) {
        create_list_of_logs()?;
    }
    let outer = variables::get(REPORT).map(PathBuf::from).filter(|_| is_child_of_run());
    let own = args.report.clone().or(outer.filter(|page| !is_stream(page)).map(|page| tagged(&page, process::id())));
    if let Some(page) = own {
        let page = path::absolute(page)?;
        command.env(DIRECTORY, watcher::start(&page)?).env(REPORT, page).env("EBBPOOL_HISTORY", "1");
    } else if is_child_of_run() {
        command.env_remove(REPORT);
    }
    Ok(())
}

/// The list in which the C library notes the logs of this run: see its `names.rs`. The program inherits it.
fn create_list_of_logs() -> io::Result<()> {
    let name = CString::new(format!("ebbpool-logs-{}", process::id()))?;
    // SAFETY: the name is a C string. The exec closes the first descriptor, which may have a standard one's number.
    let copy = unsafe { libc::fcntl(libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC), libc::F_DUPFD, 3) };
    if copy < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
