//! A last call before SIGTERM ends the process, as it does every worker of a `multiprocessing.Pool`.
//!
//! A handler in Python would not run while the program is inside a native call, and would then keep it from ending.

use std::ffi::c_int;
use std::io::{Read, pipe};
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{process, thread};

use pyo3::prelude::*;

/// How long the callback may take, its wait for the GIL included.
const PATIENCE: Duration = Duration::from_secs(1);

static CALLBACK: OnceLock<Py<PyAny>> = OnceLock::new();
/// The process whose thread reads the pipe, and the end to write to. The child of a fork has no such thread.
static ARMED_IN: AtomicU32 = AtomicU32::new(0);
static PIPE: AtomicI32 = AtomicI32::new(-1);

/// Calls `callback` if SIGTERM is about to end this process or a forked child, once that has a pool.
#[pyfunction]
pub fn before_termination(callback: Py<PyAny>) {
    let _ = CALLBACK.set(callback);
}

/// It leaves alone a program that handles or ignores the signal, now or later.
pub fn arm() {
    let Some(callback) = CALLBACK.get() else { return };
    let ours = on_signal as *const () as libc::sighandler_t;
    // SAFETY: all zeros are a valid `sigaction`, and this only reads the present one.
    let present = unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGTERM, std::ptr::null(), &raw mut present);
        present.sa_sigaction
    };
    // The signal's default does not end process 1.
    if ![libc::SIG_DFL, ours].contains(&present) || [1, ARMED_IN.load(SeqCst)].contains(&process::id()) {
        return;
    }
    let Ok((mut reader, writer)) = pipe() else { return };
    let wait = move || {
        if reader.read_exact(&mut [0]).is_ok() {
            let (done, finished) = mpsc::channel::<()>();
            let call = move || drop((Python::try_attach(|py| callback.call0(py).map(drop).ok()), done));
            let _ = thread::Builder::new().spawn(call).map(|_| finished.recv_timeout(PATIENCE));
            terminate();
        }
    };
    if thread::Builder::new().name("ebbpool-sigterm".into()).spawn(wait).is_ok() {
        PIPE.store(writer.into_raw_fd(), SeqCst);
        ARMED_IN.store(process::id(), SeqCst);
        // SAFETY: the handler makes only calls that are safe in one.
        unsafe { libc::signal(libc::SIGTERM, ours) };
    }
}

extern "C" fn on_signal(_: c_int) {
    // SAFETY: the length is the byte's. A write that succeeds leaves `errno` alone.
    if ARMED_IN.load(SeqCst) != process::id() || unsafe { libc::write(PIPE.load(SeqCst), b"!".as_ptr().cast(), 1) } != 1
    {
        terminate();
    }
}

fn terminate() {
    // SAFETY: they take no pointer.
    unsafe {
        libc::signal(libc::SIGTERM, libc::SIG_DFL);
        libc::kill(libc::getpid(), libc::SIGTERM);
    }
}
