//! Folding events into one digest.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, LazyLock, Mutex};

use ebbpool::Pool;
use ebbpool::sim::{Outcome, Sim};

static VERBOSE: LazyLock<bool> = LazyLock::new(|| std::env::var_os("EBBPOOL_TEST_VERBOSE").is_some());

#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<DefaultHasher>>);

impl Recorder {
    pub fn digest(&self) -> u64 {
        self.0.lock().unwrap().finish()
    }

    pub fn event(&self, event: impl Debug) {
        let text = format!("{event:?}");
        if *VERBOSE {
            println!("  {text}");
        }
        self.0.lock().unwrap().write(text.as_bytes());
    }

    pub fn result<T: Debug, E: Debug>(&self, result: Result<T, E>) -> Option<T> {
        self.event(&result);
        result.ok()
    }

    /// Records every driver call. With `odds`, one in that many fails.
    pub fn intercept(&self, sim: &Sim, odds: Option<u64>) {
        let recorder = self.clone();
        sim.intercept(move |call| {
            recorder.event(call);
            match odds.map(|odds| recorder.digest() % (2 * odds)) {
                Some(0) => Outcome::Fail,
                Some(1) => Outcome::DeviceFull,
                _ => Outcome::Proceed,
            }
        });
    }

    /// All but the size of the pool's own metadata.
    pub fn statistics(&self, pool: &Pool) {
        let mut stats = pool.stats();
        stats.bookkeeping_bytes = 0;
        self.event(stats);
    }

    pub fn checkpoint(&self, sim: &Sim, pool: &Pool) {
        self.statistics(pool);
        self.event((pool.layout(), sim.usage(), sim.violations()));
    }
}
