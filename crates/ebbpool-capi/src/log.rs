//! A pool's log file.
//!
//! A logged pool lists its pointers here, and not in the threads' tables. So every free of one takes the general path,
//! and the warm path of a free has no test for a log. The child of a fork reaches no log of its parent's: inherited
//! pools do nothing and are never dropped, and its list of logs to flush starts empty.

use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ebbpool::Block;
use ebbpool::internal::Log;
use rustc_hash::FxHashMap;

use crate::globals::{globals, locked};
use crate::status::{EBBPOOL_DRIVER_ERROR, Failure, Result};

pub struct PoolLog {
    pub rows: Log,
    /// By address, each live pointer's block and the stream that allocated it.
    pub pointers: Mutex<FxHashMap<u64, (Block, usize)>>,
    /// For reading the rows back, if they go to a regular file.
    readable: Option<File>,
}

impl PoolLog {
    pub(crate) fn open(pattern: &str, device: u64) -> io::Result<Arc<Self>> {
        let name = pattern.replace("{pid}", &std::process::id().to_string()).replace("{device}", &device.to_string());
        let (file, path) = claim(Path::new(&name))?;
        let readable = path.and_then(|path| File::open(path).ok());
        Self::start(file, readable)
    }

    /// One that only reports read, in a temporary file that goes with the process however that ends.
    pub(crate) fn unnamed() -> io::Result<Arc<Self>> {
        let file = tempfile::tempfile()?;
        Self::start(file.try_clone()?, Some(file))
    }

    fn start(file: File, readable: Option<File>) -> io::Result<Arc<Self>> {
        let rows = Log::new(BufWriter::with_capacity(1 << 16, file)).map_err(io::Error::other)?;
        // With its header, the file is a log however the process ends. A failure is kept for the next flush to report.
        let _ = rows.flush();
        let log = Arc::new(Self { rows, pointers: Mutex::default(), readable });
        let mut all = locked(&globals().logs);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&log));
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.swap(true, Relaxed) {
            // SAFETY: the library is never unloaded.
            unsafe { libc::atexit(flush_all) };
        }
        Ok(log)
    }

    pub(crate) fn flush(&self) -> Result<()> {
        self.rows.flush().map_err(|error| Failure::new(EBBPOOL_DRIVER_ERROR, error.to_string()))
    }

    /// The rows up to now, if they can be read back.
    pub(crate) fn so_far(&self) -> Result<Option<impl Read>> {
        self.flush()?;
        let sized = self.readable.as_ref().and_then(|file| Some((file, file.metadata().ok()?.len())));
        Ok(sized.map(|(file, len)| FromStart { file, at: 0 }.take(len)))
    }

    pub(crate) fn is_at(&self, path: &Path) -> bool {
        let identity = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let own = self.readable.as_ref().and_then(|file| identity(file.metadata()));
        own.is_some() && own == identity(path.metadata())
    }
}

/// Reads without moving the file's position, which the writer and other readers may share.
struct FromStart<'a> {
    file: &'a File,
    at: u64,
}

impl Read for FromStart<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.at).inspect(|&count| self.at += count as u64)
    }
}

/// Empties the file at `path`. If another pool is writing that, in any process, it takes `run.2.csv` for `run.csv`, and
/// so on. Gives the name too, if it is a regular file.
fn claim(path: &Path) -> io::Result<(File, Option<PathBuf>)> {
    let (mut name, mut number) = (path.to_owned(), 1);
    loop {
        let file = File::options().append(true).create(true).open(&name)?;
        if !file.metadata()?.is_file() {
            return Ok((file, None));
        }
        // SAFETY: the file is open.
        let refused = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0;
        // A file system with no locks is written all the same.
        if !refused || io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock {
            return file.set_len(0).map(|()| (file, Some(name)));
        }
        number += 1;
        name = numbered(path, number);
    }
}

fn numbered(path: &Path, number: u64) -> PathBuf {
    let extension = path.extension().map(|extension| format!(".{}", extension.display()));
    path.with_extension(format!("{number}{}", extension.unwrap_or_default()))
}

extern "C" fn flush_all() {
    let _ = std::panic::catch_unwind(|| {
        let logs: Vec<_> = locked(&globals().logs).iter().filter_map(|log| log.upgrade()).collect();
        for error in logs.iter().filter_map(|log| log.rows.flush().err()) {
            eprintln!("ebbpool: {error}");
        }
    });
}
