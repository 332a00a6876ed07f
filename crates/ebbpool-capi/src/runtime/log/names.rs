//! Choosing a log's file. A pool empties only an old log: never another kind of file, nor a log that is being written
//! or is from the same run.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process;

use bstr::ByteSlice;
use ebbpool::internal::LOG_HEADER;
use ebbpool_run::outputs::{descriptor_named, tagged};
use ebbpool_run::variables;

use crate::runtime::log::sites;

pub enum Destination {
    /// Empty, and locked for as long as it is open.
    Regular(File, PathBuf),
    Stream(File),
}

/// Opens the file that `pattern` names. If that is taken, it takes `run.2.csv` for `run.csv`, and so on.
pub fn claim(pattern: &Path, device: u64) -> io::Result<Destination> {
    let name = pattern.as_os_str().as_bytes().replace("{pid}", process::id().to_string());
    let path = PathBuf::from(OsString::from_vec(name.replace("{device}", device.to_string())));
    // Opening such a name again would start at the file's beginning, over what the program has printed.
    if let Some(descriptor) = descriptor_named(&path) {
        return duplicate(descriptor).map(Destination::Stream);
    }
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return File::options().append(true).open(path).map(Destination::Stream);
    }
    let mut written = written_in_this_run()?;
    let earlier = io::read_to_string(&written)?;
    for number in 1.. {
        let name = if number == 1 { path.clone() } else { tagged(&path, number) };
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&name)?;
        // The lock comes first, as a log that another process has just begun has no header yet.
        if !lock(&file) {
            continue;
        }
        let (identity, start) = (identity(&file)?, start_of(&file)?);
        if let Some(what) = other_use(&file, &identity, &start) {
            // The user chose only the first name.
            if number == 1 {
                return Err(io::Error::other(format!("it would overwrite {}, which is {what}", name.display())));
            }
            continue;
        }
        let has_rows = after_header(&start).and_then(<[u8]>::first).is_some_and(|&first| first != 0);
        if !(has_rows && earlier.split_inclusive('\n').any(|line| line == identity)) {
            written.write_all(identity.as_bytes())?;
            return file.set_len(0).map(|()| Destination::Regular(file, name));
        }
    }
    unreachable!("the names outlast the disk")
}

/// A line with the file's device and inode.
fn identity(file: &File) -> io::Result<String> {
    file.metadata().map(|file| format!("{} {}\n", file.dev(), file.ino()))
}

/// Why a log must not replace `file`, which has this `identity` and begins with `start`.
fn other_use(file: &File, identity: &str, start: &[u8]) -> Option<&'static str> {
    let is_same =
        |descriptor| duplicate(descriptor).and_then(|file| self::identity(&file)).is_ok_and(|it| it == identity);
    // If the program has closed one of these, `file` may have its number.
    if [1, 2].into_iter().filter(|&descriptor| descriptor != file.as_raw_fd()).any(is_same) {
        return Some("the program's standard output or error: choose another name, or /dev/stdout");
    }
    (!start.is_empty() && after_header(start).is_none()).then_some("not a log: choose another name")
}

fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: a descriptor that is not open only gives an error, and the new one is ours.
    unsafe { owned(libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3)) }
}

/// # Safety
/// `descriptor` is negative, or new and nobody else's.
unsafe fn owned(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: the caller's contract.
    (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) }).ok_or_else(io::Error::last_os_error)
}

/// As far as the first byte after a header.
fn start_of(file: &File) -> io::Result<Vec<u8>> {
    let mut start = vec![0; LOG_HEADER.len() + sites::COLUMN.len() + 1];
    file.read_at(&mut start, 0).map(|count| start[..count].to_vec())
}

/// What follows the header in `start`, if that is a log's.
fn after_header(start: &[u8]) -> Option<&[u8]> {
    let rest = start.strip_prefix(LOG_HEADER.trim_end().as_bytes())?;
    rest.strip_prefix(sites::COLUMN.as_bytes()).unwrap_or(rest).strip_prefix(b"\n")
}

/// A file system with no locks is written all the same.
fn lock(file: &File) -> bool {
    // SAFETY: the file is open.
    let refused = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0;
    !refused || io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock
}

/// The list of the logs of this process, or of all under one `ebbpool run`. It is a file in memory, whose descriptor is
/// never closed and so outlives an `exec`. It is found again by its name, which has the id of the process that made it.
fn written_in_this_run() -> io::Result<File> {
    let own = process::id();
    let open = |path: PathBuf| File::options().read(true).append(true).open(path);
    let find = |process: u32| {
        let name = PathBuf::from(format!("/memfd:ebbpool-logs-{process} (deleted)"));
        let mut descriptors = fs::read_dir(format!("/proc/{process}/fd")).ok()?.flatten().map(|entry| entry.path());
        open(descriptors.find(|path| path.read_link().is_ok_and(|target| target == name))?).ok()
    };
    if let Some(found) = variables::first_process().and_then(find).or_else(|| find(own)) {
        return Ok(found);
    }
    let name = CString::new(format!("ebbpool-logs-{own}"))?;
    // SAFETY: the name is a C string, and the descriptor is new.
    let list = unsafe { owned(libc::memfd_create(name.as_ptr(), 0)) }?;
    list.try_clone().inspect(|_| std::mem::forget(list))
}
