//! A last call before SIGTERM ends the process, as it does every worker of a `multiprocessing.Pool`.
//!
//! The call needs locks that the interrupted thread may hold, so it runs on a thread of its own.

use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;
use std::{process, thread};

/// How long the callback may take.
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(1);

/// The process whose thread waits for `WAKE`. The child of a fork has no such thread.
static ARMED_IN: AtomicU32 = AtomicU32::new(0);
/// Never freed. Not a pipe, as the program may close a descriptor and use its number again.
static WAKE: AtomicPtr<libc::sem_t> = AtomicPtr::new(std::ptr::null_mut());
/// The process that has had the signal.
static SIGNALLED_IN: AtomicU32 = AtomicU32::new(0);

/// The program goes on while the callback runs. If it reaches its exit meanwhile, the signal must still be what ends it.
pub fn end_if_terminated() {
    if SIGNALLED_IN.load(SeqCst) == process::id() {
        terminate();
    }
}

/// Calls `callback` if SIGTERM is about to end this process. It leaves alone a program that handles or ignores the
/// signal, now or later.
pub fn arm(callback: fn()) {
    // The signal's default does not end process 1.
    if ![libc::SIG_DFL, ours()].contains(&disposition()) || [1, ARMED_IN.load(SeqCst)].contains(&process::id()) {
        return;
    }
    let wake = Box::into_raw(Box::<libc::sem_t>::new_uninit()).cast();
    // SAFETY: the memory is ours, and lasts. It cannot fail for a private semaphore at 0.
    unsafe { libc::sem_init(wake, 0, 0) };
    WAKE.store(wake, SeqCst);
    let wake = AtomicPtr::new(wake);
    let wait = move || {
        // SAFETY: it is a semaphore. The wait fails only if a signal interrupts it.
        while unsafe { libc::sem_wait(wake.load(SeqCst)) } != 0 {}
        let (done, finished) = mpsc::channel::<()>();
        let call = move || {
            callback();
            drop(done);
        };
        let _ = thread::Builder::new().spawn(call).map(|_| finished.recv_timeout(CALLBACK_TIMEOUT));
        terminate();
    };
    if thread::Builder::new().name("ebbpool-sigterm".into()).spawn(wait).is_ok() {
        ARMED_IN.store(process::id(), SeqCst);
        // SAFETY: the handler makes only calls that are safe in one.
        unsafe { libc::signal(libc::SIGTERM, ours()) };
    }
}

fn ours() -> libc::sighandler_t {
    on_signal as *const () as libc::sighandler_t
}

fn disposition() -> libc::sighandler_t {
    // SAFETY: all zeros are a valid `sigaction`, and this only reads the present one.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGTERM, std::ptr::null(), &raw mut present);
        present.sa_sigaction
    }
}

extern "C" fn on_signal(_: c_int) {
    // The program's own handler may call the one that it replaced, which without us is none.
    if disposition() != ours() {
        return;
    }
    SIGNALLED_IN.store(process::id(), SeqCst);
    // SAFETY: a process that is armed has a semaphore. A post that succeeds leaves `errno` alone.
    if ARMED_IN.load(SeqCst) != process::id() || unsafe { libc::sem_post(WAKE.load(SeqCst)) } != 0 {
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
