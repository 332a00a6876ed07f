//! A pool's log.
//!
//! The child of a fork reaches no log of its parent's: inherited pools do nothing and are never dropped, and its list of
//! logs starts empty.
//!
//! A free is written before it starts, and an allocation after it ends. So a free always comes before any allocation that
//! it made room for, and no row waits in memory for another thread's.

mod file;
mod names;
pub mod sites;

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use ebbpool::internal::{LOG_HEADER, LogRow, ProcessLocal};
use ebbpool::{Block, Error, FreeError};
use ebbpool_run::outputs::log_of_child;
use ebbpool_run::variables;

use crate::runtime::lock::locked;
use crate::runtime::log::file::LogFile;
use crate::runtime::log::names::{Destination, claim};
use crate::runtime::status::{EBBPOOL_DRIVER_ERROR, Failure, Result};

/// The logs to finish at exit.
static LOGS: ProcessLocal<Mutex<Vec<Weak<PoolLog>>>> = ProcessLocal::new();

/// The first process of the `ebbpool run` that this one has joined, and that process's log.
static FIRST_LOG: OnceLock<(u32, PathBuf)> = OnceLock::new();

pub struct PoolLog {
    file: Mutex<LogFile>,
    /// For reading the rows back, if they go to a regular file.
    readable: Option<File>,
    /// Its entry in the directory of `ebbpool run --report`, which makes a page from each one that a process leaves behind.
    entry: Option<PathBuf>,
    has_sites: bool,
    finished: AtomicBool,
}

impl PoolLog {
    /// The log that the `log` setting names. A child under `ebbpool run` has its own in place of the first process's.
    pub fn named(pattern: &Path, device: u64) -> io::Result<Option<Arc<Self>>> {
        let own = if log_of_parent() == Some(pattern) { log_of_child(pattern) } else { Some(pattern.into()) };
        match own {
            Some(pattern) => Self::open(&pattern, device).map(Some),
            None => variables::get(variables::REPORT).map(|_| Self::unnamed()).transpose(),
        }
    }

    fn open(pattern: &Path, device: u64) -> io::Result<Arc<Self>> {
        match claim(pattern, device)? {
            Destination::Stream(file) => Ok(Self::start(LogFile::stream(file), None, None)),
            Destination::Regular(file, path) => {
                let path = std::path::absolute(path)?;
                Self::regular(file, create_entry(|entry| symlink(&path, entry)).map(|((), entry)| entry))
            }
        }
    }

    /// A log for the `history` setting, in a temporary file that is deleted with the process, or with its `ebbpool run`.
    pub fn unnamed() -> io::Result<Arc<Self>> {
        match create_entry(|entry| File::create_new(entry)) {
            Some((file, entry)) => Self::regular(file, Some(entry)),
            None => Self::regular(tempfile::tempfile()?, None),
        }
    }

    fn regular(file: File, entry: Option<PathBuf>) -> io::Result<Arc<Self>> {
        Ok(Self::start(LogFile::regular(file.try_clone()?), Some(file), entry))
    }

    fn start(mut file: LogFile, readable: Option<File>, entry: Option<PathBuf>) -> Arc<Self> {
        // A failure is kept for the next flush to report.
        let has_sites = sites::namer().is_some();
        file.append([LOG_HEADER.trim_end(), if has_sites { sites::COLUMN } else { "" }, "\n"].concat().as_bytes());
        let log = Arc::new(Self { file: Mutex::new(file), readable, entry, has_sites, finished: false.into() });
        let mut all = locked(LOGS.get());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&log));
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.swap(true, Relaxed) {
            // SAFETY: the library is never unloaded.
            unsafe { libc::atexit(close_all) };
        }
        log
    }

    pub fn flush(&self) -> Result<()> {
        locked(&self.file).flush();
        self.len().map(drop)
    }

    /// Its file, if that can be read back.
    #[cfg_attr(not(feature = "report"), expect(dead_code))]
    pub fn readable(&self) -> Option<&File> {
        self.readable.as_ref()
    }

    #[cfg(feature = "report")]
    pub fn entry(&self) -> Option<&Path> {
        self.entry.as_deref()
    }

    /// The bytes of its rows up to now. It fails if writing ever has.
    pub fn len(&self) -> Result<u64> {
        locked(&self.file).len().map_err(|error| Failure::new(EBBPOOL_DRIVER_ERROR, stops_short(error)))
    }

    /// Call it before anyone can free the block. Readers take a failure's row to mean that memory ran out, so any other
    /// error gets no row. For a `client`, it may run foreign code.
    pub fn allocated(&self, outcome: &ebbpool::Result<Block>, size: u64, stream: usize, client: Option<&CStr>) {
        if matches!(outcome, Ok(_) | Err(Error::OutOfMemory(_))) {
            let site = client.zip(sites::namer()).filter(|_| self.has_sites).and_then(|(client, namer)| namer(client));
            self.append(&LogRow::allocation(outcome, size, stream), site.as_deref().unwrap_or_default());
        }
    }

    /// Logs the free of `block`, and runs it. If it fails, the block is logged as allocated again.
    pub fn free(
        &self,
        block: Block,
        stream: usize,
        free: impl FnOnce(Block) -> std::result::Result<(), FreeError>,
    ) -> std::result::Result<(), FreeError> {
        self.append(&LogRow::free(&block, stream), "");
        free(block).map_err(|failed| {
            let (error, block) = (failed.error().clone(), failed.into_block());
            self.append(&LogRow::revival(&block, stream), "");
            FreeError::new(error, block)
        })
    }

    fn append(&self, row: &LogRow, site: &str) {
        let line = row.line();
        let longer = self.has_sites.then(|| [line.as_bytes().trim_ascii_end(), b",", site.as_bytes(), b"\n"].concat());
        locked(&self.file).append(longer.as_deref().unwrap_or(line.as_bytes()));
    }

    /// Takes the NULs off for good, and reports a failure to write. A second call does nothing.
    pub fn finish(&self) {
        if !self.finished.swap(true, Relaxed) {
            let mut file = locked(&self.file);
            file.finish();
            if let Err(error) = file.len() {
                let _ = writeln!(io::stderr(), "ebbpool: {}", stops_short(error));
            }
        }
    }

    /// Finishes it, and tells `ebbpool run` that it needs no page.
    pub fn close(&self) {
        self.finish();
        let _ = self.entry.as_ref().map(fs::remove_file);
    }
}

impl Drop for PoolLog {
    fn drop(&mut self) {
        self.close();
    }
}

/// Has `make` create this log's entry in the directory that `ebbpool run --report` keeps, if there is one.
fn create_entry<T>(make: impl FnMut(&Path) -> io::Result<T>) -> Option<(T, PathBuf)> {
    let (directory, prefix) = (variables::get(variables::DIRECTORY)?, format!("{}.", std::process::id()));
    let made = tempfile::Builder::new().prefix(&prefix).suffix(".csv").make_in(directory, make).ok()?;
    made.keep().ok()
}

fn stops_short(error: &io::Error) -> String {
    format!("the allocation log stops short, as it could not be written: {error}")
}

pub fn all_logs() -> Vec<Arc<PoolLog>> {
    locked(LOGS.get()).iter().filter_map(|log| log.upgrade()).collect()
}

pub fn join_run(first_process: u32) {
    variables::get(variables::LOG).map(|log| FIRST_LOG.set((first_process, log.into())));
}

/// The first process's log, unless this is that process.
fn log_of_parent() -> Option<&'static Path> {
    FIRST_LOG.get().filter(|(first, _)| *first != std::process::id()).map(|(_, log)| log.as_path())
}

/// The first process's log, if it is a stream and this process therefore has none.
pub fn denied() -> Option<&'static Path> {
    log_of_parent().filter(|log| log_of_child(log).is_none())
}

extern "C" fn close_all() {
    let _ = std::panic::catch_unwind(|| all_logs().iter().for_each(|log| log.close()));
}
