//! Has the loader put our library in front of the CUDA driver, in every process of the program.
//!
//! Runtimes open the driver by name and search only that object and its dependencies. So for each of the driver's names
//! we preload a stub, which depends on our library first and on the driver second. The stubs are on no search path,
//! where a linker or Triton would take them for the driver.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{io, ptr};

use ebbpool_run::stub::{self, DRIVER_NAMES};
use ebbpool_run::variables::{self, DRIVER};

use crate::run::cache::Cache;

static LIBRARY: &[u8] = include_bytes!(env!("PRELOAD_LIBRARY"));

const PRELOAD: &str = "LD_PRELOAD";
/// How the names of our files start.
const PREFIX: &str = "ebbpool-preload";

/// The file that the loader picks for the driver, if there is one. It does not start CUDA.
pub fn find_driver() -> Option<PathBuf> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: the driver's initializers are made to run in any process, and it stays loaded. A success fills `info`.
    let file = unsafe {
        let handle = libc::dlopen(DRIVER_NAMES[0].as_ptr(), libc::RTLD_LAZY).as_mut()?;
        // The name may mean a stub already. We never stand in for this function, so it is the real driver's.
        let function = libc::dlsym(handle, c"cuInit".as_ptr());
        CStr::from_ptr((libc::dladdr(function, info.as_mut_ptr()) != 0).then(|| info.assume_init())?.dli_fname)
    };
    path::absolute(OsStr::from_bytes(file.to_bytes())).ok()
}

/// Takes out what an outer `ebbpool run` has preloaded, if anything.
pub fn remove_outer(command: &mut Command) {
    if variables::get(DRIVER).is_some() {
        set_preloads(command.env_remove(DRIVER), users_preloads());
    }
}

pub fn add(command: &mut Command, driver: &Path) -> Result<(), String> {
    let ours = Cache::with_first_usable(|cache| write_files(cache, driver))?;
    // The driver itself would take its name before the stub could. The stub loads it anyway.
    let is_driver = |entry: &Path| {
        DRIVER_NAMES.iter().any(|name| entry.as_os_str().as_bytes() == name.to_bytes())
            || entry.canonicalize().is_ok_and(|file| driver.canonicalize().is_ok_and(|driver| driver == file))
    };
    // The user's come first, as a sanitizer's runtime must, and so that one that wraps the driver wraps us.
    set_preloads(command, users_preloads().into_iter().filter(|entry| !is_driver(entry)).chain(ours).collect());
    // AddressSanitizer refuses to start behind any other library, for fear that it replaces `malloc`. Ours does not.
    let mut options = OsString::from("verify_asan_link_order=0");
    options.extend(variables::get("ASAN_OPTIONS").into_iter().flat_map(|own| [":".into(), own]));
    command.env("ASAN_OPTIONS", options).env(DRIVER, driver);
    Ok(())
}

/// The library, and then the stubs. It is preloaded itself so that it comes before a `libebbpool.so` of the program's,
/// and is the primary instance.
fn write_files(cache: &Cache, driver: &Path) -> io::Result<Vec<PathBuf>> {
    let library = cache.store(PREFIX, LIBRARY)?;
    let needed = [CString::new(library.as_os_str().as_bytes())?, CString::new(driver.as_os_str().as_bytes())?];
    let header = LIBRARY.get(..size_of::<libc::Elf64_Ehdr>()).ok_or(io::ErrorKind::UnexpectedEof)?;
    // SAFETY: the length is a header's, and any bytes are valid for one.
    let header = unsafe { ptr::read_unaligned(header.as_ptr().cast()) };
    let stubs = DRIVER_NAMES.map(|name| stub::write(header, name, &[&needed[0], &needed[1]]));
    [Ok(library)].into_iter().chain(stubs.iter().map(|stub| cache.store(&format!("{PREFIX}-stub"), stub))).collect()
}

fn users_preloads() -> Vec<PathBuf> {
    let list = variables::get(PRELOAD).unwrap_or_default();
    let entries = list.as_bytes().split(|byte| b": ".contains(byte)).map(|entry| Path::new(OsStr::from_bytes(entry)));
    let is_users = |name: &OsStr| !name.as_bytes().starts_with(PREFIX.as_bytes());
    entries.filter(|entry| entry.file_name().is_some_and(is_users)).map(Into::into).collect()
}

fn set_preloads(command: &mut Command, entries: Vec<PathBuf>) {
    match Vec::from_iter(entries.iter().map(|entry| entry.as_os_str())).join(OsStr::new(":")) {
        list if list.is_empty() => command.env_remove(PRELOAD),
        list => command.env(PRELOAD, list),
    };
}
