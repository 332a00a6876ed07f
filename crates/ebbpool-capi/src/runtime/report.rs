//! Making the page that says where a pool's memory went.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use ebbpool_report::Report;

use crate::runtime::log::all_logs;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::{EBBPOOL_DRIVER_ERROR, Failure, Result};

pub fn write(pool: &ebbpool_pool, path: &Path) -> Result<()> {
    let refuse = |why: String| Failure::invalid(format!("cannot write the page to {}: {why}", path.display()));
    if is_open_log(path) {
        return Err(refuse("it is a pool's log".into()));
    }
    std::fs::write(path, page(pool)?).map_err(|error| refuse(error.to_string()))
}

pub fn page(pool: &ebbpool_pool) -> Result<String> {
    let place = pool.gpu().map_or("the host".into(), |gpu| format!("GPU {gpu}"));
    let name = format!("The pool on {place}, in process {}", std::process::id());
    let mut history = match pool.log() {
        Some(log) => log.len().map(|len| log.readable().map(|file| FromStart { file, at: 0 }.take(len)))?,
        None => None,
    };
    Report::of_pool(&name, pool.core(), history.as_mut().map(|log| log as &mut dyn Read))
        .and_then(|report| report.page())
        .map_err(|error| Failure::new(EBBPOOL_DRIVER_ERROR, format!("no report: {error}")))
}

/// Whether a pool of this process is writing its log to `path`.
fn is_open_log(path: &Path) -> bool {
    let identity = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
    let mut files = all_logs().into_iter().filter_map(|log| identity(log.readable()?.metadata()));
    identity(path.metadata()).is_some_and(|wanted| files.any(|file| file == wanted))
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
