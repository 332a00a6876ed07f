//! A pool's log.
//!
//! A logged pool lists its pointers here, and not in the threads' tables. So every free of one takes the general path,
//! and the warm path of a free has no test for a log. The child of a fork reaches no log of its parent's: inherited
//! pools do nothing and are never dropped, and its list of logs to finish starts empty.
//!
//! A free is written before it starts, and an allocation after it ends. So a free always comes before any allocation that
//! it made room for, and no row waits in memory for another thread's.

mod file;
mod names;

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ebbpool::internal::{LOG_HEADER, LogRow};
use ebbpool::{Block, Error, FreeError};
use rustc_hash::FxHashMap;

use crate::globals::{globals, locked};
use crate::status::{EBBPOOL_DRIVER_ERROR, Failure, Result};
use file::LogFile;
use names::Destination;

pub struct PoolLog {
    pub rows: Rows,
    /// By address, each live pointer's block and the stream that allocated it.
    pub pointers: Mutex<FxHashMap<u64, (Block, usize)>>,
    /// For reading the rows back, if they go to a regular file.
    readable: Option<File>,
    /// What leads `ebbpool run` to it, if the process is killed. It goes at a normal end.
    entry: Option<PathBuf>,
    finished: AtomicBool,
}

pub struct Rows(Mutex<LogFile>);

impl PoolLog {
    pub(crate) fn open(pattern: &Path, device: u64) -> io::Result<Arc<Self>> {
        match names::claim(pattern, device)? {
            Destination::Stream(file) => Ok(Self::start(LogFile::stream(file), None, None)),
            Destination::Regular(file, path) => {
                let path = std::path::absolute(path)?;
                Self::regular(file, enter(|entry| symlink(&path, entry)).map(|((), entry)| entry))
            }
        }
    }

    /// One that only reports read, in a temporary file that goes with the process, or with its `ebbpool run`.
    pub(crate) fn unnamed() -> io::Result<Arc<Self>> {
        match enter(|entry| File::create_new(entry)) {
            Some((file, entry)) => Self::regular(file, Some(entry)),
            None => Self::regular(tempfile::tempfile()?, None),
        }
    }

    fn regular(file: File, entry: Option<PathBuf>) -> io::Result<Arc<Self>> {
        Ok(Self::start(LogFile::regular(file.try_clone()?), Some(file), entry))
    }

    fn start(mut file: LogFile, readable: Option<File>, entry: Option<PathBuf>) -> Arc<Self> {
        // A failure is kept for the next flush to report.
        file.append(LOG_HEADER.as_bytes());
        let log = Arc::new(Self {
            rows: Rows(Mutex::new(file)),
            pointers: Mutex::default(),
            readable,
            entry,
            finished: false.into(),
        });
        let mut all = locked(&globals().logs);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&log));
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.swap(true, Relaxed) {
            // SAFETY: the library is never unloaded.
            unsafe { libc::atexit(close_all) };
        }
        log
    }

    pub(crate) fn flush(&self) -> Result<()> {
        let mut file = locked(&self.rows.0);
        file.flush();
        length(&file).map(drop)
    }

    /// The rows up to now, if they can be read back.
    pub(crate) fn so_far(&self) -> Result<Option<impl Read>> {
        let len = length(&locked(&self.rows.0))?;
        Ok(self.readable.as_ref().map(|file| FromStart { file, at: 0 }.take(len)))
    }

    /// Whether a pool of this process is writing its log to `path`.
    pub(crate) fn any_is_at(path: &Path) -> bool {
        let identity = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let mut files = all().into_iter().filter_map(|log| identity(log.readable.as_ref()?.metadata()));
        identity(path.metadata()).is_some_and(|wanted| files.any(|file| file == wanted))
    }

    /// Takes the NULs off for good, and reports a failure to write. A second call does nothing.
    fn finish(&self) {
        if !self.finished.swap(true, Relaxed) {
            let mut file = locked(&self.rows.0);
            file.finish();
            if let Err(error) = file.len() {
                let _ = writeln!(io::stderr(), "ebbpool: {}", stops_short(error));
            }
        }
    }

    /// Finishes it, and tells `ebbpool run` that it needs no page.
    fn close(&self) {
        self.finish();
        // Python may have removed it already.
        let _ = self.entry.as_ref().map(fs::remove_file);
    }
}

impl Drop for PoolLog {
    fn drop(&mut self) {
        self.close();
    }
}

impl Rows {
    /// Call it before anyone can free the block. Readers take a failure's row to mean that memory ran out, so any other
    /// error gets no row.
    pub fn allocated(&self, outcome: &ebbpool::Result<Block>, size: u64, stream: usize) {
        if matches!(outcome, Ok(_) | Err(Error::OutOfMemory(_))) {
            self.append(&LogRow::allocation(outcome, size, stream));
        }
    }

    pub fn free(
        &self,
        block: Block,
        stream: usize,
        free: impl FnOnce(Block) -> std::result::Result<(), FreeError>,
    ) -> std::result::Result<(), FreeError> {
        self.append(&LogRow::free(&block, stream));
        free(block).map_err(|failed| {
            let (error, block) = (failed.error().clone(), failed.into_block());
            self.append(&LogRow::revival(&block, stream));
            FreeError::new(error, block)
        })
    }

    fn append(&self, row: &LogRow) {
        let line = row.line();
        locked(&self.0).append(line.as_bytes());
    }
}

/// Has `make` create this log's entry in the directory that `ebbpool run --report` keeps, if there is one.
fn enter<T>(make: impl FnMut(&Path) -> io::Result<T>) -> Option<(T, PathBuf)> {
    let (directory, prefix) = (std::env::var_os("EBBPOOL_RUN_DIRECTORY")?, format!("{}.", std::process::id()));
    let made = tempfile::Builder::new().prefix(&prefix).suffix(".csv").make_in(directory, make).ok()?;
    made.keep().ok()
}

fn length(file: &LogFile) -> Result<u64> {
    file.len().map_err(|error| Failure::new(EBBPOOL_DRIVER_ERROR, stops_short(error)))
}

fn stops_short(error: &io::Error) -> String {
    format!("the allocation log stops short, as it could not be written: {error}")
}

fn all() -> Vec<Arc<PoolLog>> {
    locked(&globals().logs).iter().filter_map(|log| log.upgrade()).collect()
}

/// Leaves every log of this copy of the library as plain CSV, for a process that will end without `exit`.
pub fn finish_logs() {
    all().iter().for_each(|log| log.finish());
}

extern "C" fn close_all() {
    let _ = std::panic::catch_unwind(|| all().iter().for_each(|log| log.close()));
}

/// Reads without moving the file's position, which other readers may share.
struct FromStart<'a> {
    file: &'a File,
    at: u64,
}

impl Read for FromStart<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.at).inspect(|&count| self.at += count as u64)
    }
}
