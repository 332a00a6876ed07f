//! Running Python on another thread, for a caller that may hold a framework's lock and so must not wait for the GIL.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, PoisonError, mpsc};
use std::time::Duration;

use ebbpool_capi::{ProcessLocal, locked};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::package;

/// How long the exit waits for helpers that are still at work.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Python's own threads get this much, and finalizers may count on it.
const STACK: usize = 8 << 20;

#[derive(Default)]
struct Helpers {
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    running: usize,
    closed: bool,
}

static HELPERS: ProcessLocal<Helpers> = ProcessLocal::new();

thread_local!(static IS_HELPER: Cell<bool> = const { Cell::new(false) });

/// Counts one helper in `State::running` for as long as it lives.
struct HelperGuard(&'static Helpers);

impl HelperGuard {
    fn take() -> Option<Self> {
        let helpers = HELPERS.get();
        let mut state = locked(&helpers.state);
        (!state.closed).then(|| {
            state.running += 1;
            Self(helpers)
        })
    }
}

impl Drop for HelperGuard {
    fn drop(&mut self) {
        locked(&self.0.state).running -= 1;
        self.0.ended.notify_all();
    }
}

/// Starts `work` on a new thread, and waits for it for at most `timeout`, without the GIL. It does nothing at exit,
/// or from inside other such work.
pub fn run(timeout: Duration, work: impl FnOnce(Python<'_>) + Send + 'static) {
    let Some(guard) = (!IS_HELPER.get() && package::is_running()).then(HelperGuard::take).flatten() else { return };
    let (working, ended) = mpsc::channel::<()>();
    // If there is no thread to be had, the channel closes at once.
    let _ = std::thread::Builder::new().name("ebbpool-collect".into()).stack_size(STACK).spawn(move || {
        IS_HELPER.set(true);
        package::attached(work);
        drop((guard, working));
    });
    let ended = Mutex::new(ended);
    wait_without_gil(|| _ = locked(&ended).recv_timeout(timeout));
}

/// For a thread that may or may not have the GIL.
pub fn wait_without_gil(wait: impl Fn() + Sync) {
    if holds_gil() { package::detached(wait) } else { wait() }
}

pub fn is_helper() -> bool {
    IS_HELPER.get()
}

pub fn is_busy() -> bool {
    locked(&HELPERS.get().state).running > 0
}

/// Starts no more helpers, and lets those at work finish: one that began later could find the interpreter gone.
#[pyfunction]
pub fn close_helpers(py: Python<'_>) {
    py.detach(|| {
        let helpers = HELPERS.get();
        let mut state = locked(&helpers.state);
        state.closed = true;
        let wait = helpers.ended.wait_timeout_while(state, EXIT_TIMEOUT, |state| state.running > 0);
        drop(wait.unwrap_or_else(PoisonError::into_inner));
    });
}

/// `PyGILState_Check` says yes to every thread once there has been a second interpreter.
fn holds_gil() -> bool {
    type Current = unsafe extern "C" fn() -> *mut ffi::PyThreadState;
    // SAFETY: these are one function's names from 3.13 on and before it. It, and the last call, need no GIL.
    unsafe {
        [c"PyThreadState_GetUnchecked", c"_PyThreadState_UncheckedGet"]
            .into_iter()
            .find_map(|name| package::unstable_function::<Current>(name))
            .map(|current| current())
            .is_some_and(|state| !state.is_null() && state == ffi::PyGILState_GetThisThreadState())
    }
}
