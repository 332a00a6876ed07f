//! Puts rows in order, and gets them to the writer with no lock held.
//!
//! Rows are written in the order of their places. A place may be reserved before its row is known to be true, and
//! holds up the writing of those behind it, but not their threads. Whoever finds the writer idle takes it out,
//! writes what is ready, and puts it back. After the writer's first error nothing more is written, so the log is
//! always a prefix of the true one.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};

use super::row::{HEADER, Row};
use crate::base::{Condvar, Error, Mutex, MutexGuard, Result, locked, thread_number};

/// With this many rows queued behind a slow writer, threads wait for it.
const BACKLOG: usize = 1 << 14;

pub(super) struct Journal {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    places: VecDeque<Place>,
    /// The number of the first place.
    first: u64,
    pen: Pen,
    sleepers: usize,
    /// Whether a flush has returned the writer's error.
    reported: bool,
}

enum Place {
    Reserved,
    Filled(Row),
    Cancelled,
}

enum Pen {
    Idle(Box<dyn Write + Send>),
    Taken { thread: u64 },
    Broken(Error),
}

impl Journal {
    pub fn new(mut writer: Box<dyn Write + Send>) -> Result<Self> {
        writer.write_all(HEADER.as_bytes()).map_err(broken)?;
        let state = State { places: VecDeque::new(), first: 0, pen: Pen::Idle(writer), sleepers: 0, reported: false };
        Ok(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn append(&self, row: Row, flush: bool) {
        let mut state = locked(&self.state);
        state.places.push_back(Place::Filled(row));
        self.keep_up(state, flush);
    }

    /// Takes the next place, which must be settled later.
    pub fn reserve(&self) -> u64 {
        let mut state = locked(&self.state);
        state.places.push_back(Place::Reserved);
        state.end() - 1
    }

    pub fn settle(&self, place: u64, row: Option<Row>) {
        let mut state = locked(&self.state);
        let index = (place - state.first) as usize;
        state.places[index] = row.map_or(Place::Cancelled, Place::Filled);
        self.wake(&state);
        self.keep_up(state, false);
    }

    /// Waits until every place taken so far can be written, and writes and flushes them.
    pub fn flush(&self) -> Result<()> {
        let state = locked(&self.state);
        if matches!(state.pen, Pen::Taken { thread } if thread == thread_number()) {
            return Err(Error::InvalidArgument("a log's writer cannot flush that log: flush it from outside".into()));
        }
        let end = state.end();
        let is_early = |state: &State| state.first + (state.ready() as u64) < end;
        self.write(self.sleep_while(state, |state| matches!(state.pen, Pen::Taken { .. }) || is_early(state)), true);
        let State { pen: Pen::Broken(error), reported, .. } = &mut *locked(&self.state) else { return Ok(()) };
        *reported = true;
        Err(error.clone())
    }

    fn keep_up(&self, state: MutexGuard<'_, State>, flush: bool) {
        let is_behind = |state: &State| {
            state.places.len() > BACKLOG && matches!(state.pen, Pen::Taken { thread } if thread != thread_number())
        };
        self.write(self.sleep_while(state, is_behind), flush);
    }

    /// Writes the rows that are ready, unless the writer is taken. Those that come meanwhile are left for the
    /// next call, so that no thread is kept writing for the others.
    fn write(&self, mut state: MutexGuard<'_, State>, flush: bool) {
        let ready = match state.pen {
            Pen::Taken { .. } => return,
            _ => state.ready(),
        };
        state.first += ready as u64;
        let places: Vec<_> = state.places.drain(..ready).collect();
        let mut writer = match mem::replace(&mut state.pen, Pen::Taken { thread: thread_number() }) {
            Pen::Idle(writer) => writer,
            broken => {
                state.pen = broken;
                return;
            }
        };
        drop(state);

        let mut text = Vec::new();
        for place in places {
            if let Place::Filled(row) = place {
                text.extend(row.line().as_bytes());
            }
        }
        // A panic must not unwind through the caller, which may have a block to hand out.
        let written = catch_unwind(AssertUnwindSafe(move || {
            writer.write_all(&text)?;
            if flush { writer.flush().map(|()| writer) } else { Ok(writer) }
        }));
        let written = written.unwrap_or_else(|_| Err(io::Error::other("it panicked")));
        let pen = written.map_err(broken).map_or_else(Pen::Broken, Pen::Idle);

        let mut state = locked(&self.state);
        state.pen = pen;
        self.wake(&state);
    }

    fn sleep_while<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        test: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        state.sleepers += 1;
        state = self.changed.wait_while(state, |state| test(state)).unwrap_or_else(PoisonError::into_inner);
        state.sleepers -= 1;
        state
    }

    /// A notification is a system call even when nobody waits.
    fn wake(&self, state: &State) {
        if state.sleepers > 0 {
            self.changed.notify_all();
        }
    }
}

impl State {
    fn end(&self) -> u64 {
        self.first + self.places.len() as u64
    }

    /// How many places come before the first reserved one.
    fn ready(&self) -> usize {
        self.places.iter().take_while(|place| !matches!(place, Place::Reserved)).count()
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if !locked(&self.state).reported
            && let Err(error) = self.flush()
        {
            let _ = writeln!(io::stderr(), "ebbpool: {error}");
        }
    }
}

fn broken(error: io::Error) -> Error {
    let why = format!("the allocation log stops short, as its writer failed: {error}. Mend that and start a new log");
    Error::Other(Arc::new(io::Error::new(error.kind(), why)))
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ScopedJoinHandle};

    use super::*;

    /// Whether `thread` goes to sleep in the journal, rather than finish.
    fn sleeps<T>(journal: &Journal, thread: &ScopedJoinHandle<'_, T>) -> bool {
        while !thread.is_finished() && locked(&journal.state).sleepers == 0 {
            thread::yield_now();
        }
        !thread.is_finished()
    }

    #[test]
    fn a_flush_waits_for_a_place_that_was_reserved_before_it() {
        let journal = Journal::new(Box::new(io::sink())).unwrap();
        let place = journal.reserve();
        thread::scope(|scope| {
            let slept = sleeps(&journal, &scope.spawn(|| journal.flush().unwrap()));
            journal.settle(place, None);
            assert!(slept);
        });
    }

    #[test]
    fn a_slow_writer_holds_threads_up_once_the_backlog_is_full() {
        let journal = Journal::new(Box::new(io::sink())).unwrap();
        let pen = mem::replace(&mut locked(&journal.state).pen, Pen::Taken { thread: thread_number() });
        thread::scope(|scope| {
            let busy = scope.spawn(|| (0..2 * BACKLOG).for_each(|_| journal.settle(journal.reserve(), None)));
            let slept = sleeps(&journal, &busy);
            let mut state = locked(&journal.state);
            state.pen = pen;
            journal.wake(&state);
            assert_eq!((slept, state.places.len()), (true, BACKLOG + 1));
        });
    }
}
