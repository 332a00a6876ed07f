//! The names of the logs and pages of one run.

use std::fmt::Display;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

/// The descriptor that a name such as `/dev/stdout` stands for.
pub fn descriptor_named(path: &Path) -> Option<RawFd> {
    match path.to_str()? {
        "/dev/stdout" => Some(1),
        "/dev/stderr" => Some(2),
        name => name.strip_prefix("/dev/fd/").or(name.strip_prefix("/proc/self/fd/"))?.parse().ok(),
    }
}

/// Whether it is a pipe, a terminal or a descriptor, and so no place for files beside it.
pub fn is_stream(path: &Path) -> bool {
    descriptor_named(path).is_some() || path.metadata().is_ok_and(|found| !found.is_file())
}

/// `run.TAG.csv` for `run.csv`.
pub fn tagged(path: &Path, tag: impl Display) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{tag}"));
    name.extend(path.extension().into_iter().flat_map(|own| [".".as_ref(), own]));
    path.with_file_name(name)
}

/// The log of a child of the process that has the log `first`. It has none if that is a stream: the rows of two
/// processes are no log, and the child's descriptor may be another pipe.
pub fn log_of_child(first: &Path) -> Option<PathBuf> {
    if first.to_string_lossy().contains("{pid}") {
        return Some(first.into());
    }
    (!is_stream(first)).then(|| tagged(first, "{pid}"))
}
