//! Keeping hooks on a [helper thread](crate::gc_thread) out of graph captures, which a finalizer could end.
//!
//! Such a hook goes on when its caller has stopped waiting, so the pool's own check before it is not enough. A helper
//! does not start during a capture. One that is at work is told to stop between two finalizers until the capture is
//! over, and the capture waits for that. It waits only so long, as a finalizer may want a lock of the capturing thread.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Condvar, Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

use ebbpool_capi::{ProcessLocal, ebbpool_on_capture, locked};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::{gc_thread, package};

/// How long a capture waits for a finalizer.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The module that calls `gc.collect` and the callbacks.
const CALLER: &str = "ebbpool._hooks";

struct Gate {
    /// Nobody waits for the GIL with this held.
    state: Mutex<State>,
    changed: Condvar,
    listening: Once,
}

#[derive(Default)]
struct State {
    captures: usize,
    /// By the address of their Python thread state, which lives while they are here or `profiling` is not 0.
    helpers: BTreeMap<usize, Helper>,
    /// How many threads are giving helpers the profile function.
    profiling: usize,
}

#[derive(Default)]
struct Helper {
    /// Whether a capture waits for it: it has not stopped, and none has given up on its present finalizer.
    awaited: bool,
    profiled: bool,
}

static GATE: ProcessLocal<Gate> = ProcessLocal::new();

impl Default for Gate {
    fn default() -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), listening: Once::new() }
    }
}

impl Gate {
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut locked(&self.state));
        self.changed.notify_all();
        result
    }

    /// Gives up the GIL if it has to wait.
    fn lock_when(&self, py: Python<'_>, ready: fn(&State) -> bool) -> MutexGuard<'_, State> {
        loop {
            if let Some(state) = Some(locked(&self.state)).filter(|state| ready(state)) {
                return state;
            }
            let wait = || drop(self.changed.wait_while(locked(&self.state), |state| !ready(state)));
            package::park_if_ended(|| py.detach(wait));
        }
    }

    /// Holds this helper here while there is a capture.
    fn pass(&self, py: Python<'_>) {
        let me = thread_state(py);
        self.update(|state| state.helpers.entry(me).or_default().awaited = false);
        self.lock_when(py, |state| state.captures == 0).helpers.entry(me).or_default().awaited = true;
    }
}

/// Hears of the captures that begin from now on. Any thread may call this, with or without the GIL.
pub fn listen() {
    // SAFETY: Python never unloads the listener. It fails only if an older copy of the library serves the process.
    GATE.get().listening.call_once(|| _ = unsafe { ebbpool_on_capture(Some(on_capture), null_mut()) });
}

/// Runs `hook`, on a helper.
pub fn outside_captures(py: Python<'_>, hook: impl FnOnce(Python<'_>)) {
    let (gate, me) = (GATE.get(), thread_state(py));
    gate.pass(py);
    hook(py);
    let helper = gate.lock_when(py, |state| state.profiling == 0).helpers.remove(&me);
    gate.changed.notify_all();
    if helper.is_some_and(|helper| helper.profiled) {
        // SAFETY: the thread state is this thread's.
        unsafe { set_profile(py, me, None) };
    }
}

extern "C" fn on_capture(begins: bool, _: *mut c_void) {
    let gate = GATE.get();
    let is_awaiting = |state: &mut State| state.helpers.values().any(|helper| helper.awaited);
    let must_wait = gate.update(|state| {
        state.captures = if begins { state.captures + 1 } else { state.captures.saturating_sub(1) };
        // A hook that captures cannot wait for itself.
        begins && is_awaiting(state) && !gc_thread::is_helper()
    });
    if must_wait {
        let start = Instant::now();
        gc_thread::run(TIMEOUT, profile_helpers);
        let left = TIMEOUT.saturating_sub(start.elapsed());
        gc_thread::wait_without_gil(|| drop(gate.changed.wait_timeout_while(locked(&gate.state), left, is_awaiting)));
        gate.update(|state| state.helpers.values_mut().for_each(|helper| helper.awaited = false));
    }
}

/// Not done from the start, as from Python 3.12 on a profile function slows every thread.
fn profile_helpers(py: Python<'_>) {
    let gate = GATE.get();
    let helpers: Vec<_> = gate.update(|state| {
        state.profiling += 1;
        state.helpers.values_mut().for_each(|helper| helper.profiled = true);
        state.helpers.keys().copied().collect()
    });
    // SAFETY: `profiling` keeps the thread states alive, even if an audit hook gives up the GIL.
    helpers.into_iter().for_each(|helper| unsafe { set_profile(py, helper, Some(stop_between_finalizers)) });
    gate.update(|state| state.profiling -= 1);
}

type Profile = unsafe extern "C" fn(*mut ffi::PyObject, *mut ffi::PyObject, c_int, *mut ffi::PyObject) -> c_int;

/// Stops only at either end of an outermost finalizer, where that holds no lock.
unsafe extern "C" fn stop_between_finalizers(
    _: *mut ffi::PyObject,
    frame: *mut ffi::PyObject,
    event: c_int,
    _: *mut ffi::PyObject,
) -> c_int {
    const CALL: c_int = 0;
    const RETURN: c_int = 3;
    // SAFETY: Python calls a profile function with the GIL, and with a frame.
    let frame = unsafe { Bound::from_borrowed_ptr(Python::assume_attached(), frame) };
    let py = frame.py();
    let is_outermost = || {
        let globals = frame.getattr(intern!(py, "f_back"))?.getattr(intern!(py, "f_globals"))?;
        globals.get_item(intern!(py, "__name__"))?.eq(CALLER)
    };
    if matches!(event, CALL | RETURN) && is_outermost().unwrap_or(false) {
        GATE.get().pass(py);
    }
    0
}

/// If Python lacks the function, or an audit hook refuses, a capture waits for the whole collection.
///
/// # Safety
/// `thread` is the address of a live thread state.
unsafe fn set_profile(py: Python<'_>, thread: usize, profile: Option<Profile>) {
    type Set = unsafe extern "C" fn(*mut ffi::PyThreadState, Option<Profile>, *mut ffi::PyObject) -> c_int;
    // SAFETY: the caller's contract, we are attached, and the function has had this type since Python 3.9.
    unsafe {
        package::unstable_function::<Set>(c"_PyEval_SetProfile").map(|set| set(thread as _, profile, null_mut()));
    }
    drop(PyErr::take(py));
}

fn thread_state(_: Python<'_>) -> usize {
    // SAFETY: we are attached.
    unsafe { ffi::PyThreadState_Get() as usize }
}
