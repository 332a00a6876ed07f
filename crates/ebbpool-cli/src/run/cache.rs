//! Where the preloaded files are kept.
//!
//! Loading a file runs it, and each process loads it by its path. So only the user may be able to change the file, or
//! any directory on the way to it. A file is named by its contents, and is compared with them before each use.

use std::env;
use std::ffi::CString;
use std::fs::{self, DirBuilder, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const WRITABLE_BY_OTHERS: u32 = libc::S_IWGRP | libc::S_IWOTH;

/// A directory that only the user can change, from which the loader can preload.
pub struct Cache(PathBuf);

impl Cache {
    /// Tries the user's cache and then the temporary directories, until `work` succeeds in one.
    pub fn with_first_usable<T>(work: impl Fn(&Self) -> io::Result<T>) -> Result<T, String> {
        let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let home = absolute("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let temporary = [absolute("XDG_RUNTIME_DIR"), absolute("TMPDIR")].into_iter().flatten();
        let temporary = temporary.chain(["/tmp", "/var/tmp", "/dev/shm"].map(Into::into));
        let others = temporary.map(|folder| folder.join(format!("ebbpool-cache-{}", user())));
        let mut problems = Vec::new();
        for folder in home.map(|home| home.join("ebbpool")).into_iter().chain(others) {
            match Self::open(&folder).and_then(|cache| work(&cache)) {
                Ok(done) => return Ok(done),
                Err(error) => problems.push(format!("{}: {error}", folder.display())),
            }
        }
        let problems = problems.join("; ");
        Err(format!("no directory can hold the library to preload ({problems}). XDG_CACHE_HOME chooses another"))
    }

    fn open(folder: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let folder = folder.canonicalize()?;
        // In a user namespace the machine's root has another number, which the owner of /proc shows.
        let trusted = [user(), 0, fs::metadata("/proc").map_or(0, |proc| proc.uid())];
        let is_guarded = |above: Metadata| {
            trusted.contains(&above.uid())
                && (above.mode() & WRITABLE_BY_OTHERS == 0 || above.mode() & libc::S_ISVTX != 0)
        };
        let problem = if folder.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) {
            "LD_PRELOAD cannot name a path with a space, a colon or a dollar sign"
        } else if !is_private(&folder.metadata()?) || !folder.ancestors().all(|it| it.metadata().is_ok_and(is_guarded))
        {
            "another user could change it"
        } else if is_noexec(&folder)? {
            "it is mounted noexec"
        } else {
            return Ok(Self(folder));
        };
        Err(io::Error::other(problem))
    }

    /// The path of a file that has `contents`. It appears whole or not at all, as other runs share the directory.
    pub fn store(&self, prefix: &str, contents: &[u8]) -> io::Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        hasher.write(contents);
        let path = self.0.join(format!("{prefix}-{:016x}.so", hasher.finish()));
        let is_ours = || path.symlink_metadata().is_ok_and(|file| file.is_file() && is_private(&file));
        if !(is_ours() && fs::read(&path).is_ok_and(|found| found == contents)) {
            let mut file = tempfile::Builder::new().prefix(prefix).suffix(".partial").tempfile_in(&self.0)?;
            file.write_all(contents)?;
            file.persist(&path)?;
        }
        if is_ours() { Ok(path) } else { Err(io::Error::other("a file there is not yours alone")) }
    }
}

fn user() -> u32 {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::geteuid() }
}

fn is_private(file: &Metadata) -> bool {
    file.uid() == user() && file.mode() & WRITABLE_BY_OTHERS == 0
}

fn is_noexec(folder: &Path) -> io::Result<bool> {
    let (name, mut status) = (CString::new(folder.as_os_str().as_bytes())?, MaybeUninit::uninit());
    // SAFETY: the name is a C string, and a success fills `status`.
    let status = unsafe { (libc::statvfs(name.as_ptr(), status.as_mut_ptr()) == 0).then(|| status.assume_init()) };
    status.map(|status| status.f_flag & libc::ST_NOEXEC != 0).ok_or_else(io::Error::last_os_error)
}
