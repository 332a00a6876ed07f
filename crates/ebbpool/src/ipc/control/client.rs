//! Sending a request to other processes, and waiting a bounded time for their answers.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::directory::Group;
use super::message::{Action, PoolStatus, Request, decode_answer};
use crate::base::descriptor::{Descriptor, poll};
use crate::base::{Error, PerProcess, Result};
use crate::ipc::handle::Address;
use crate::ipc::message::failed;
use crate::ipc::socket::Socket;

/// How long a listing, and a pool that is about to fail, wait for all the answers.
const SHORT_WAIT: Duration = Duration::from_secs(2);
/// How long a trim or a limit waits for one.
const LONG_WAIT: Duration = Duration::from_secs(10);

/// The requests for memory that were not answered in time. Until one is, its process is not asked again, so a stopped one
/// delays one failure and not each.
static OVERDUE: PerProcess<HashMap<Address, Call>> = PerProcess::new();

/// What one process said.
#[derive(Debug)]
pub struct Answer {
    /// As this process numbers it. It is 0 for one in a namespace that this cannot see.
    pub pid: u32,
    /// An error may quote the other process, and so hold any character.
    pub pools: Result<Vec<PoolStatus>>,
}

/// The pools of this user's processes, in order of process id. One that ends meanwhile is left out.
pub fn list_pools() -> Result<Vec<Answer>> {
    exchange(Request::Act { action: Action::List, device: None }, None, SHORT_WAIT)
}

/// Does `action` to the pools of process `pid`, or to those on its `device`. There is an answer for each copy of this library
/// in that process, and so none if it is not this user's or has no pool.
pub fn send_to_process(pid: u32, action: Action, device: Option<u32>) -> Result<Vec<Answer>> {
    exchange(Request::Act { action, device }, Some(pid), LONG_WAIT)
}

fn exchange(request: Request, only: Option<u32>, timeout: Duration) -> Result<Vec<Answer>> {
    Descriptor::close_in_children()?;
    let (group, mut calls, mut answers) = (Group::of_this_process(), Vec::new(), Vec::new());
    let is_meant = |pid: u32| only.is_none_or(|only| only == pid);
    for address in group.members()? {
        match Call::connect(group, address) {
            Ok(call) => calls.extend(call.filter(|call| is_meant(call.pid) && call.send(request))),
            Err(error) => answers.push(Answer { pid: address.pid as u32, pools: Err(error) }),
        }
    }
    answers.retain(|answer| is_meant(answer.pid));
    let late = await_answers(calls, timeout, |answer| {
        answers.push(answer);
        true
    });
    answers.extend(late.iter().map(|call| Answer { pid: call.pid, pools: Err(silence()) }));
    answers.sort_by_key(|answer| answer.pid);
    Ok(answers)
}

/// Calls `answered` for each process that has a pool that `request` is for, until that returns false.
pub(super) fn ask_for_memory(group: Group, request: Request, mut answered: impl FnMut() -> bool) {
    let mut members = group.members().unwrap_or_default();
    let mut overdue = OVERDUE.lock();
    overdue.retain(|_, call| poll([call.socket.descriptor()], Some(Duration::ZERO)) == [false]);
    members.retain(|address| !overdue.contains_key(address));
    drop(overdue);
    let calls = members.into_iter().filter_map(|address| Call::connect(group, address).ok()?);
    let calls = calls.filter(|call| call.send(request)).collect();
    let late =
        await_answers(calls, SHORT_WAIT, |answer| !answer.pools.is_ok_and(|pools| !pools.is_empty()) || answered());
    OVERDUE.lock().extend(late.into_iter().map(|call| (call.address, call)));
}

/// Gives each answer to `take` as it comes, and returns the calls that have none after `timeout`. If `take` returns false,
/// it hangs up on the rest, which then stop their work.
fn await_answers(mut calls: Vec<Call>, timeout: Duration, mut take: impl FnMut(Answer) -> bool) -> Vec<Call> {
    let deadline = Instant::now() + timeout;
    while !calls.is_empty() {
        let left = deadline.saturating_duration_since(Instant::now());
        let mut is_ready = poll(calls.iter().map(|call| call.socket.descriptor()), Some(left)).into_iter();
        let ready = Vec::from_iter(calls.extract_if(.., |_| is_ready.next() == Some(true)));
        if !ready.into_iter().filter_map(Call::answer).all(&mut take) {
            return Vec::new();
        }
        if left.is_zero() {
            break;
        }
    }
    calls
}

/// A connection to a process of this user.
struct Call {
    socket: Socket,
    address: Address,
    pid: u32,
}

impl Call {
    /// `None` if the process has ended, or is another user's.
    fn connect(group: Group, address: Address) -> Result<Option<Self>> {
        let explain = |error: io::Error| match error.kind() {
            ErrorKind::WouldBlock => silence(),
            _ => failed("connecting to a Unix socket", &error),
        };
        let socket = match Socket::connect_nonblocking(&group.socket_name(address)) {
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidInput) => {
                return Ok(None);
            }
            outcome => outcome.map_err(explain)?,
        };
        let peer = socket.peer().map_err(explain)?;
        // A container's process has another id there, so the kernel's counts. Some sandboxes give the caller's own for any peer.
        let pid = if peer.pid as u32 == std::process::id() { address.pid as u32 } else { peer.pid as u32 };
        Ok(peer.is_same_user.then_some(Self { socket, address, pid }))
    }

    /// Says whether the process was still there.
    fn send(&self, request: Request) -> bool {
        self.socket.send(&request.encode(), &[]).is_ok()
    }

    /// `None` if the process hung up instead, as one does that is ending.
    fn answer(self) -> Option<Answer> {
        let received = self.socket.receive().ok().filter(|received| !received.bytes.is_empty())?;
        Some(Answer { pid: self.pid, pools: decode_answer(&received.bytes) })
    }
}

fn silence() -> Error {
    Error::Unavailable("no answer came in time: it may be stopped, or in a long call to the driver".into())
}
