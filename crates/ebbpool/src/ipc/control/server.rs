//! The thread that answers requests. It starts with the first pool, and lasts as long as the process.
//!
//! A request is a *job* of short steps, none of which waits for a caller or for the device. The thread takes one step and
//! then sleeps, so however many requests come, the program keeps the use of its locks.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use super::directory::Group;
use super::message::{Action, MOST_POOLS, PoolStatus, Request, encode_answer};
use super::registry::{Controlled, Entry};
use crate::base::clock::{as_task, start_thread, unless_exiting};
use crate::base::descriptor::{Descriptor, poll};
use crate::base::{Clock, PerProcess, Result};
use crate::ipc::handle::Address;
use crate::ipc::socket::{Listener, Socket};
use crate::tuning::IDLE_TIME;

/// The sleep after each step.
const PAUSE: Duration = Duration::from_millis(4);
/// There are at most this many jobs, and this many callers who have yet to send theirs.
const MOST_CALLERS: usize = 16;
/// How long a caller may take to send its request.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
/// How long a trim or a limit goes on for memory that queued work may still use.
const LONGEST_TRIM: Duration = Duration::from_secs(1);
/// Enough for a pool to turn out idle, and then for the fences of idle streams to pass.
const LONGEST_GIVE_BACK: Duration = IDLE_TIME.saturating_add(Duration::from_millis(100));

static STARTED: PerProcess<Option<Group>> = PerProcess::new();

/// The group that this process listens in, unless it cannot.
pub(super) fn start_once() -> Option<Group> {
    Descriptor::close_in_children().ok()?;
    let mut started = STARTED.lock();
    *started = started.or_else(|| start(Group::of_this_process()));
    *started
}

fn start(group: Group) -> Option<Group> {
    let listener = Listener::new(&group.socket_name(Address::for_this_process())).ok()?;
    start_thread("ebbpool-control", move || serve(listener)).ok().map(|_| group)
}

fn serve(mut listener: Listener) {
    let (mut silent, mut jobs) = (VecDeque::<(Socket, Duration)>::new(), VecDeque::<Job>::new());
    loop {
        if silent.is_empty() && jobs.is_empty() {
            poll([listener.descriptor()], None);
        }
        let now = Clock::Real.now();
        let room = MOST_CALLERS - jobs.len();
        silent.extend((0..room).filter_map(|_| listener.accept()).map(|(socket, _)| (socket, now)));
        for (socket, called) in std::mem::take(&mut silent) {
            match (jobs.len() < MOST_CALLERS).then(|| socket.receive().map_err(|error| error.kind())) {
                Some(Ok(received)) => jobs.extend(Job::new(socket, &received.bytes)),
                None | Some(Err(ErrorKind::WouldBlock)) if now - called < LONGEST_SILENCE => {
                    silent.push_back((socket, called));
                }
                _ => {}
            }
        }
        silent.drain(..silent.len().saturating_sub(MOST_CALLERS));
        let unfinished = jobs.pop_front().and_then(|job| unless_exiting(|| as_task(|| job.step()))?);
        jobs.extend(unfinished);
        std::thread::sleep(PAUSE);
    }
}

struct Job {
    socket: Socket,
    request: Request,
    parts: Vec<Part>,
    /// When its first step ended.
    since: Option<Duration>,
}

/// How far one pool has come.
struct Part {
    entry: Arc<Entry>,
    is_done: bool,
    keep: u64,
    released: u64,
    pending: u64,
}

impl Job {
    /// It answers a request that makes no sense at once.
    fn new(socket: Socket, bytes: &[u8]) -> Option<Self> {
        let request = Request::decode(bytes).map_err(|error| answer(&socket, Err(error))).ok()?;
        let part = |entry| Part { entry, is_done: false, keep: 0, released: 0, pending: 0 };
        Some(Self { socket, request, parts: Entry::all_for(request).into_iter().map(part).collect(), since: None })
    }

    /// Gives the job back if it needs another step.
    fn step(mut self) -> Option<Self> {
        // A caller who has given up has been told that it failed. One who sends more does not speak this protocol.
        if poll([self.socket.descriptor()], Some(Duration::ZERO)) == [true] {
            return None;
        }
        let (request, since, mut outcome) = (self.request, self.since, Ok(()));
        let longest = if matches!(request, Request::GiveBack { .. }) { LONGEST_GIVE_BACK } else { LONGEST_TRIM };
        let is_last = since.is_some_and(|since| Clock::Real.now() - since >= longest);
        for part in self.parts.iter_mut().filter(|part| !part.is_done) {
            let has_more = part.entry.clone().with_pool(|pool| part.step(pool, request, since)).unwrap_or(Ok(false));
            part.is_done = !matches!(has_more, Ok(true));
            outcome = outcome.and(has_more.map(drop));
        }
        if outcome.is_ok() && !is_last && !self.parts.iter().all(|part| part.is_done) {
            return Some(Self { since: since.or(Some(Clock::Real.now())), ..self });
        }
        answer(&self.socket, outcome.map(|()| self.statuses()));
        None
    }

    /// The largest pools first.
    fn statuses(&self) -> Vec<PoolStatus> {
        let mut all =
            Vec::from_iter(self.parts.iter().filter_map(|part| part.entry.status(part.released, part.pending)));
        all.sort_by_key(|pool| Reverse(pool.held_bytes + pool.released_bytes));
        all.truncate(MOST_POOLS);
        all
    }
}

impl Part {
    /// Says whether another step could release more.
    fn step(&mut self, pool: &dyn Controlled, request: Request, since: Option<Duration>) -> Result<bool> {
        match request {
            // The asker has no use for this pool's errors, and the others may still have memory for it.
            Request::GiveBack { .. } => return pool.give_back(since).or(Ok(false)),
            Request::Act { action: Action::List, .. } => return Ok(false),
            Request::Act { action: Action::Limit(limit), .. } if since.is_none() => {
                let Some(keep) = pool.set_limit(limit)? else { return Ok(false) };
                self.keep = keep;
            }
            Request::Act { .. } => {}
        }
        let trimmed = pool.try_trim(self.keep)?;
        self.released += trimmed.released_bytes;
        self.pending = trimmed.pending_bytes.min(trimmed.held_bytes.saturating_sub(self.keep));
        Ok(self.pending > 0)
    }
}

/// A caller who has gone, or who does not read, loses it.
fn answer(socket: &Socket, outcome: Result<Vec<PoolStatus>>) {
    let _ = socket.send(&encode_answer(outcome), &[]);
}
