//! The real GPU, which cases take in turn: checking contents waits for the whole device.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ebbpool::{Backend, Device, Stream};
use ebbpool_kernels::Kernels;

/// How long work that wrongly ignores a gate is given to run ahead.
const HEAD_START: Duration = Duration::from_millis(10);
/// A gate still closed after this long is taken for a deadlock.
const PATIENCE: Duration = Duration::from_secs(4);

pub struct Gpu {
    pub kernels: &'static Kernels,
    mismatches: AtomicU64,
}

/// The GPU, for as long as the guard is held. `None` if there is none and none is required.
pub fn take_turn() -> Option<(MutexGuard<'static, ()>, Device, Gpu)> {
    static TURN: Mutex<()> = Mutex::new(());
    static LOADED: OnceLock<Option<(Device, Kernels)>> = OnceLock::new();
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let (device, kernels) = LOADED.get_or_init(load).as_ref()?;
    Some((turn, device.clone(), Gpu { kernels, mismatches: AtomicU64::new(kernels.mismatches().unwrap()) }))
}

fn load() -> Option<(Device, Kernels)> {
    let device = Device::auto(0).unwrap();
    if device.backend() == Backend::Cuda {
        return Some((device, Kernels::load(0).unwrap()));
    }
    let required = std::env::var_os("EBBPOOL_TEST_GPU").is_some_and(|value| value == "required");
    assert!(!required, "EBBPOOL_TEST_GPU=required, but: {}", Device::cuda(0).unwrap_err());
    // The test runner hides what `eprintln!` prints, but not this.
    let note = "\nno GPU: every ::cuda case is skipped, and shows as ok. EBBPOOL_TEST_GPU=required fails them.\n";
    std::io::stderr().write_all(note.as_bytes()).unwrap();
    None
}

impl Gpu {
    /// Waits for the device, and returns the wrong bytes that kernels have found since the last call.
    pub fn new_mismatches(&self) -> u64 {
        let total = self.kernels.mismatches().unwrap();
        total.saturating_sub(self.mismatches.fetch_max(total, Relaxed))
    }

    pub fn gate(&self, stream: &Stream) -> Gate {
        // SAFETY: the stream is alive, and on this device.
        let gate = unsafe { self.kernels.gate(stream.as_raw()) }.unwrap();
        let (open, told) = mpsc::channel();
        let keeper = thread::spawn(move || {
            let in_time = told.recv_timeout(PATIENCE).is_ok();
            gate.open();
            in_time
        });
        Gate { open, keeper: Some(keeper) }
    }
}

/// A closed gate. Another thread keeps it, so that a deadlock ends soon and fails its case.
pub struct Gate {
    open: mpsc::Sender<()>,
    keeper: Option<JoinHandle<bool>>,
}

impl Drop for Gate {
    fn drop(&mut self) {
        thread::sleep(HEAD_START);
        let in_time = self.open.send(()).is_ok() && self.keeper.take().is_some_and(|keeper| keeper.join().unwrap());
        assert!(in_time || thread::panicking(), "the host waited for a stream that was waiting for the host");
    }
}
