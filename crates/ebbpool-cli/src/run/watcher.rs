//! The process that outlives a run with `--report`, writes the pages that are missing, and cleans up.
//!
//! It is a fork of the command, so nothing of the run is preloaded in it. It is no child of the program's, and gets none
//! of the signals for its group.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, panic, process, ptr, thread};

use ebbpool_run::outputs::is_stream;
use ebbpool_run::pages::{Pages, is_alive};

const POLL: Duration = Duration::from_millis(50);
/// For workers that get the signal just after the first process does.
const GRACE: Duration = Duration::from_secs(2);

/// Makes the run's temporary directory, and starts to watch this process, whose page is `page`.
pub fn start(page: &Path) -> io::Result<PathBuf> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let directory = tempfile::Builder::new().prefix("ebbpool-").permissions(private).tempdir()?;
    let (pages, first) = (Pages::new(page.into(), directory.path().into()), process::id());
    // Nothing outlives process 1, whose child the watcher would be.
    if first != 1 {
        detach(|| {
            // Standard error stays open, so whoever reads that to its end also waits for the pages.
            if !is_stream(page) {
                close_other_descriptors();
            }
            let _ = panic::catch_unwind(|| outlive(first, &pages));
            let _ = fs::remove_dir_all(directory.path());
        })?;
    }
    Ok(directory.keep())
}

fn outlive(first: u32, pages: &Pages) {
    while is_alive(first) {
        thread::sleep(POLL);
    }
    let deadline = Instant::now() + GRACE;
    while Instant::now() < deadline && pages.are_pending() {
        thread::sleep(POLL);
    }
    pages.write_for_the_dead();
}

/// Runs `work` in a grandchild that has a session of its own, and whose parent has gone.
fn detach(work: impl FnOnce()) -> io::Result<()> {
    // SAFETY: the command has started no thread that could hold a lock, and neither child returns from here.
    unsafe {
        match libc::fork() {
            -1 => return Err(io::Error::last_os_error()),
            0 => {
                libc::setsid();
                if libc::fork() == 0 {
                    let _ = panic::catch_unwind(panic::AssertUnwindSafe(work));
                }
                libc::_exit(0)
            }
            child => libc::waitpid(child, ptr::null_mut(), 0),
        };
    }
    Ok(())
}

fn close_other_descriptors() {
    let listed = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor != 2) {
        // SAFETY: this process never returns to the code that owns it.
        unsafe { libc::close(descriptor) };
    }
}
