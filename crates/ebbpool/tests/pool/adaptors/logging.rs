//! `Logging`, mostly as the trace reader sees it.

use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;

use ebbpool::adaptor::{Limit, Logging};
use ebbpool::{Error, Pool, Resource};
use ebbpool_trace::{Action, ReadOptions, Trace};

use super::Probe;
use crate::rig::{Dice, Rig, out_of_memory};
use crate::{GIB, KIB};

cases!(on [sim]:
    the_reader_gets_back_what_was_done,
    only_a_lack_of_memory_is_logged_as_a_failure,
    a_free_comes_before_an_allocation_that_overtook_it,
    threads_at_a_limit_replay_within_it,
    a_writer_that_fails_or_panics_is_reported_and_loses_no_block,
    a_writer_that_cannot_take_the_header_is_refused,
    the_writer_may_call_the_adaptor,
);

/// A writer that keeps its text, and first asks `before` about each write.
#[derive(Clone)]
struct Paper {
    text: Arc<Mutex<Vec<u8>>>,
    before: Arc<dyn Fn() -> io::Result<()> + Send + Sync>,
}

impl Paper {
    fn new() -> Self {
        Self::with(|| Ok(()))
    }

    fn with(before: impl Fn() -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self { text: Arc::default(), before: Arc::new(before) }
    }

    fn text(&self) -> String {
        String::from_utf8(self.text.lock().unwrap().clone()).unwrap()
    }

    fn trace(&self) -> Trace {
        ebbpool_trace::read(self.text().as_bytes(), &ReadOptions::default()).unwrap()
    }

    fn ops(&self) -> Vec<(Action, u64, u16)> {
        self.trace().ops().iter().map(|op| (op.action, op.size, op.stream)).collect()
    }
}

impl Write for Paper {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.before)()?;
        self.text.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn the_reader_gets_back_what_was_done(rig: &Rig) {
    let (paper, a, b) = (Paper::new(), rig.stream(), rig.stream());
    let logged = Logging::new(Probe::new(rig), BufWriter::new(paper.clone())).unwrap();
    let [first, _second, empty] = [100, 2000, 0].map(|size| logged.allocate(size, &a).unwrap());
    let row = format!(",allocate,{:#x},100,{:#x}\n", first.address(), a.as_raw());
    out_of_memory(logged.allocate(100 * GIB, &a));
    let first = logged.upstream().refused_free(&logged, first, &a);
    [first, empty].into_iter().for_each(|block| logged.free(block, &b).unwrap());
    logged.flush().unwrap();

    let (text, figures) = (paper.text(), paper.trace().figures().clone());
    assert!(text.starts_with("Thread,Time,Action,Pointer,Size,Stream\n") && text.contains(&row), "{text}");
    assert_eq!(paper.ops(), [(Action::Allocate, 100, 0), (Action::Allocate, 2000, 0), (Action::Free, 100, 1)]);
    assert_eq!((figures.recorded_failures, figures.unmatched_frees, figures.end_live_bytes), (1, 0, 2000));
}

fn only_a_lack_of_memory_is_logged_as_a_failure(rig: &Rig) {
    let (paper, stream) = (Paper::new(), rig.stream());
    let logged = Logging::new(rig.pool(), paper.clone()).unwrap();
    assert!(matches!(logged.allocate_aligned(100, 3, &stream), Err(Error::InvalidArgument(_))));
    out_of_memory(logged.allocate(100 * GIB, &stream));
    assert_eq!(paper.text().matches("failure").count(), 1);
}

fn a_free_comes_before_an_allocation_that_overtook_it(rig: &Rig) {
    let (paper, stream) = (Paper::new(), rig.stream());
    let logged = Arc::new(Logging::new(Probe::new(rig), paper.clone()).unwrap());
    let (same, same_stream) = (logged.clone(), stream.clone());
    logged.upstream().during_next_free(move || drop(same.allocate(200, &same_stream).unwrap()));
    logged.free(logged.allocate(100, &stream).unwrap(), &stream).unwrap();
    assert_eq!(paper.ops(), [(Action::Allocate, 100, 0), (Action::Free, 100, 0), (Action::Allocate, 200, 0)]);
    assert_eq!(paper.trace().figures().missing_frees, 0);
}

fn threads_at_a_limit_replay_within_it(rig: &Rig) {
    let paper = Paper::with(|| {
        thread::yield_now();
        Ok(())
    });
    let (logged, stream) =
        (Logging::new(Limit::new(rig.pool(), 4 * KIB).unwrap(), paper.clone()).unwrap(), rig.stream());
    thread::scope(|scope| {
        for mut dice in [1, 2, 3, 4].map(Dice) {
            let (logged, stream) = (&logged, &stream);
            scope.spawn(move || {
                for _ in 0..10 {
                    let blocks = (0..200).filter_map(|_| logged.allocate(1 + dice.below(3 * KIB), stream).ok());
                    blocks.for_each(|block| logged.free(block, stream).unwrap());
                    logged.flush().unwrap();
                }
            });
        }
    });
    let figures = paper.trace().figures().clone();
    assert_eq!(figures.allocations + figures.recorded_failures, 8000);
    assert_eq!((figures.frees, figures.missing_frees, figures.unmatched_frees), (figures.allocations, 0, 0));
    assert!(figures.peak_live_bytes <= 4 * KIB, "{figures:?}");
}

fn a_writer_that_fails_or_panics_is_reported_and_loses_no_block(rig: &Rig) {
    for cause in ["the disk is full", "panicked"] {
        let (writes, stream) = (AtomicUsize::new(0), rig.stream());
        let paper = Paper::with(move || match writes.fetch_add(1, Relaxed) {
            2 if cause == "panicked" => panic!("on purpose"),
            2 => Err(io::Error::other(cause)),
            _ => Ok(()),
        });
        let logged = Logging::new(rig.pool(), paper.clone()).unwrap();
        for block in [1, 2, 3].map(|size| logged.allocate(size, &stream).unwrap()) {
            logged.free(block, &stream).unwrap();
            assert!(matches!(logged.flush(), Err(Error::Other(error)) if error.to_string().contains(cause)));
        }
        assert_eq!(logged.upstream().stats().live_bytes, 0);
        assert_eq!(paper.ops(), [(Action::Allocate, 1, 0)], "a log with a gap would replay wrongly");
    }
}

fn a_writer_that_cannot_take_the_header_is_refused(rig: &Rig) {
    let error = Logging::new(rig.pool(), Paper::with(|| Err(io::Error::other("read-only")))).unwrap_err();
    assert!(error.to_string().contains("read-only"), "{error}");
}

fn the_writer_may_call_the_adaptor(rig: &Rig) {
    let (this, stream) = (Arc::new(OnceLock::<Weak<Logging<Pool>>>::new()), rig.stream());
    let (inner, inner_stream) = (this.clone(), stream.clone());
    let paper = Paper::with(move || {
        if let Some(logged) = inner.get().and_then(Weak::upgrade) {
            let _kept = logged.allocate(7, &inner_stream).unwrap();
            assert!(matches!(logged.flush(), Err(Error::InvalidArgument(_))));
        }
        Ok(())
    });
    let logged = Arc::new(Logging::new(rig.pool(), paper.clone()).unwrap());
    this.set(Arc::downgrade(&logged)).unwrap();
    let _kept = logged.allocate(100, &stream).unwrap();
    drop(logged);
    assert_eq!(paper.ops(), [(Action::Allocate, 100, 0), (Action::Allocate, 7, 0)]);
}
