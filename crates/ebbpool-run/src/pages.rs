//! The pages of `ebbpool run --report`, also of processes that were killed.
//!
//! The run has a temporary directory. Each log has an entry there, `PID.*.csv`, until its process has written its own
//! pages. So the entries of a process that is gone are the logs that it left.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process;

use ebbpool_report::Report;
use ebbpool_trace::ReadOptions;

use crate::outputs::{is_stream, tagged};
use crate::stderr::say;
use crate::variables;

/// Where the pages of one run go.
pub struct Pages {
    /// The first process's page.
    path: PathBuf,
    directory: PathBuf,
    first_process: u32,
}

impl Pages {
    /// Those of a run whose first process is this one.
    pub fn new(path: PathBuf, directory: PathBuf) -> Self {
        Self { path, directory, first_process: process::id() }
    }

    /// Those of the run that this process is under, if that has `--report`.
    pub fn of_this_run() -> Option<Self> {
        let (path, directory) = (variables::get(variables::REPORT)?, variables::get(variables::DIRECTORY)?);
        Some(Self { path: path.into(), directory: directory.into(), first_process: variables::first_process()? })
    }

    /// Writes a page of this process's own. `entry` is one of its logs', and `tag` tells a further device's page apart.
    pub fn write(&self, page: &str, entry: Option<&Path>, tag: Option<&str>) -> io::Result<()> {
        self.publish(page, entry.unwrap_or(Path::new(&format!("{}.csv", process::id()))), tag)
    }

    /// Writes the page of each of this process's `entries` whose log has an allocation, and says whether any had.
    pub fn write_from_logs(&self, entries: &[PathBuf]) -> bool {
        entries.iter().filter(|entry| self.write_from_log(entry, false)).count() > 0
    }

    /// Writes the pages of the processes that have ended, and of the programs that this one ran before an `exec`. Call it
    /// once this process's own entries are gone.
    pub fn write_for_the_dead(&self) {
        for entry in self.entries() {
            if process_of(&entry).is_some_and(|owner| owner == process::id() || !is_alive(owner)) {
                self.write_from_log(&entry, true);
                let _ = fs::remove_file(entry);
            }
        }
    }

    /// Whether a process that is still running has a log and no page yet.
    pub fn are_pending(&self) -> bool {
        self.entries().iter().filter_map(|entry| process_of(entry)).any(is_alive)
    }

    fn entries(&self) -> Vec<PathBuf> {
        let all = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut entries: Vec<_> = all.filter(|path| path.extension().is_some_and(|it| it == "csv")).collect();
        entries.sort();
        entries
    }

    /// Says whether the log had an allocation.
    fn write_from_log(&self, entry: &Path, is_dead: bool) -> bool {
        let owner = process_of(entry).unwrap_or_default();
        let write = || {
            let page = draw(&entry.canonicalize()?).map_err(io::Error::other)?;
            if is_dead {
                say(format_args!("process {owner} left a log, and did not live to write its report"));
            }
            self.publish(&page, entry, None)
        };
        has_allocation(entry)
            .and_then(|is_used| if is_used { write().map(|()| true) } else { Ok(false) })
            .unwrap_or_else(|error| {
                say(format_args!("process {owner} left a log, but there is no report: {error}"));
                true
            })
    }

    /// Writes it under a name that no other entry of this run has taken.
    fn publish(&self, page: &str, entry: &Path, tag: Option<&str>) -> io::Result<()> {
        let child = process_of(entry).filter(|&owner| owner != self.first_process);
        let name = if is_stream(&self.path) {
            if child.is_some() {
                return Err(io::Error::other(format!("{} is the first process's", self.path.display())));
            }
            File::options().append(true).open(&self.path)?.write_all(page.as_bytes())?;
            self.path.clone()
        } else {
            let own = child.map_or_else(|| self.path.clone(), |child| tagged(&self.path, child));
            let own = tag.map_or_else(|| own.clone(), |tag| tagged(&own, tag));
            let mut names = (1u64..).map(|number| if number == 1 { own.clone() } else { tagged(&own, number) });
            let name = names.find(|name| self.take(name, entry)).expect("the names outlast the disk");
            fs::write(&name, page)?;
            name
        };
        say(format_args!("the report is {}", name.display()));
        Ok(())
    }

    /// An entry gets its name again, so a page that a kill cut short is replaced.
    fn take(&self, page: &Path, entry: &Path) -> bool {
        let mut claim = self.directory.join(page.file_name().unwrap_or_default()).into_os_string();
        claim.push(".taken");
        let entry = Path::new(entry.file_name().unwrap_or_default());
        match symlink(entry, &claim) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => fs::read_link(claim).is_ok_and(|it| it == entry),
            // The directory is gone if this process has outlived the first.
            _ => true,
        }
    }
}

/// One that has ended is listed until its parent has waited for it.
pub fn is_alive(process: u32) -> bool {
    let status = fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
    let state = status.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.trim_ascii_start().first());
    state.is_some_and(|state| !b"ZX".contains(state))
}

fn process_of(entry: &Path) -> Option<u32> {
    entry.file_name()?.to_str()?.split('.').next()?.parse().ok()
}

fn has_allocation(log: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(log)?.take(4096).read_to_end(&mut start)?;
    Ok(String::from_utf8_lossy(&start).contains(",allocate"))
}

fn draw(log: &Path) -> Result<String, Box<dyn std::error::Error + Send + Sync>> {
    let mut options = ReadOptions::default();
    options.details = true;
    let trace = ebbpool_trace::read(File::open(log)?, &options)?;
    Ok(Report::of_trace(&log.to_string_lossy(), trace)?.page()?)
}
