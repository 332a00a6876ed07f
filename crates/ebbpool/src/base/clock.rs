//! Time for housekeeping: a thread that wakes when a task is due, or a clock that a test moves by hand.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::base::sync::thread::{self, JoinHandle};
use crate::base::sync::{self, Mutex, thread_local};
use crate::base::{Error, Result, locked};

/// Something to do from time to time.
pub(crate) trait Task: Send + Sync {
    /// Does it, and says how long to sleep. `None` is until the alarm is woken.
    fn run(&self, now: Duration) -> Option<Duration>;
}

pub(crate) enum Clock {
    Real,
    Manual(Arc<ManualClock>),
}

impl Clock {
    /// The time since some fixed moment.
    pub fn now(&self) -> Duration {
        match self {
            Self::Real => sync::uptime(),
            Self::Manual(clock) => locked(&clock.0).0,
        }
    }

    /// Runs `task` whenever it is due.
    pub fn start(&self, task: Weak<dyn Task>) -> Result<Worker> {
        let flags = Arc::new(WakeFlags::default());
        let thread = match self {
            // Under shuttle the thread is what is tested, so a simulated device has one too.
            Self::Manual(clock) if !cfg!(shuttle) => {
                locked(&clock.0).1.push(Entry { task, flags: flags.clone(), due: None });
                None
            }
            _ => Some(spawn(task, flags.clone())?),
        };
        Ok(Worker { flags, waker: thread.as_ref().map(|thread| thread.thread().clone()), thread: Mutex::new(thread) })
    }
}

#[derive(Default)]
struct WakeFlags {
    woken: sync::AtomicBool,
    stopped: sync::AtomicBool,
}

/// Controls a started task.
pub(crate) struct Worker {
    flags: Arc<WakeFlags>,
    waker: Option<thread::Thread>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    /// Makes the task due now.
    pub fn wake(&self) {
        self.flags.woken.store(true, SeqCst);
        self.waker.iter().for_each(sync::unpark);
    }

    /// Ends the task, and waits for a run in progress on another thread.
    pub fn stop(&self) {
        self.flags.stopped.store(true, SeqCst);
        self.wake();
        let thread = locked(&self.thread).take();
        // A task that panicked has said so already.
        let _ = thread.filter(|thread| thread.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}

thread_local!(static IN_TASK: Cell<bool> = const { Cell::new(false) });

/// Whether the calling thread is running a task.
pub(crate) fn in_task() -> bool {
    IN_TASK.get()
}

/// Does `work` as a task's, so that its driver calls are not counted as the program's.
pub(crate) fn as_task<T>(work: impl FnOnce() -> T) -> T {
    let outer = IN_TASK.replace(true);
    let result = work();
    IN_TASK.set(outer);
    result
}

fn run(task: &Weak<dyn Task>, now: Duration) -> Option<Duration> {
    as_task(|| task.upgrade().and_then(|task| task.run(now)))
}

/// Starts a thread that calls the driver only inside [`unless_exiting`].
pub(crate) fn start_thread(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    static AT_EXIT: AtomicBool = AtomicBool::new(false);
    if !AT_EXIT.swap(true, SeqCst) {
        stop_tasks_at_exit();
    }
    THREADS_OF.store(std::process::id(), SeqCst);
    thread::Builder::new().name(name.into()).spawn(body)
}

fn spawn(task: Weak<dyn Task>, flags: Arc<WakeFlags>) -> Result<JoinHandle<()>> {
    let body = move || {
        let mut sleep = None;
        loop {
            sleep.map_or_else(sync::park, sync::park_timeout);
            if flags.stopped.load(SeqCst) {
                return;
            }
            sleep = unless_exiting(|| run(&task, Clock::Real.now())).flatten();
        }
    };
    start_thread("ebbpool-release", body).map_err(|error| {
        Error::Unavailable(format!("the release thread could not start ({error}): turn automatic release off"))
    })
}

static EXITING: AtomicBool = AtomicBool::new(false);
static RUNNING: AtomicUsize = AtomicUsize::new(0);
/// The process that has the threads. A forked child has none to wait for.
static THREADS_OF: AtomicU32 = AtomicU32::new(0);

/// Does `work`, and holds up the exit meanwhile, unless that has begun.
pub(crate) fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    RUNNING.fetch_add(1, SeqCst);
    let result = (!EXITING.load(SeqCst)).then(work);
    RUNNING.fetch_sub(1, SeqCst);
    result
}

/// Stops them ahead of the exit handlers that there are so far. So it follows each start of a driver.
pub(crate) fn stop_tasks_at_exit() {
    // SAFETY: the function does not unwind.
    unsafe { libc::atexit(stop_at_exit) };
}

/// Keeps our threads out of a driver that is shutting down. The wait is bounded, as one may be in a call that
/// waits for a kernel that never ends.
extern "C" fn stop_at_exit() {
    if EXITING.swap(true, SeqCst) {
        return;
    }
    let deadline = Instant::now() + Duration::from_secs(1);
    while THREADS_OF.load(SeqCst) == std::process::id() && RUNNING.load(SeqCst) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

struct Entry {
    task: Weak<dyn Task>,
    flags: Arc<WakeFlags>,
    due: Option<Duration>,
}

/// The time, and the tasks that are not running now.
#[derive(Default)]
pub(crate) struct ManualClock(Mutex<(Duration, Vec<Entry>)>);

impl ManualClock {
    /// Moves time on, and runs each task on this thread whenever it falls due.
    pub fn advance(&self, by: Duration) {
        let end = locked(&self.0).0.saturating_add(by);
        while let Some((now, mut entry)) = self.next_due(end) {
            entry.due = run(&entry.task, now).and_then(|sleep| now.checked_add(sleep));
            locked(&self.0).1.push(entry);
        }
    }

    fn next_due(&self, end: Duration) -> Option<(Duration, Entry)> {
        let (now, entries) = &mut *locked(&self.0);
        entries.retain(|entry| !entry.flags.stopped.load(SeqCst));
        entries
            .iter_mut()
            .filter(|entry| entry.flags.woken.swap(false, SeqCst))
            .for_each(|entry| entry.due = Some(*now));
        let next = entries.iter().enumerate().filter_map(|(i, entry)| Some((entry.due.filter(|&due| due <= end)?, i)));
        let next = next.min();
        *now = next.map_or(end, |(due, _)| due).max(*now);
        next.map(|(_, i)| (*now, entries.remove(i)))
    }
}
