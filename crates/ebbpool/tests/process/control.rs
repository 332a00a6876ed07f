//! Listing, trimming and limiting another process's pools, and the requests that must do no harm.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::thread;

use ebbpool::internal::{Action, PoolStatus, list_pools, send_to_process};
use ebbpool::{Device, Pool, Result, Size, Stream};

use crate::peer::Peer;
use crate::program::{self, become_one_if_started_so, carry_out, listed, sockets_of};
use crate::{MIB, assert_fails, child, wait_until};

cases!(on [host, standin, cuda]: a_pool_is_listed_trimmed_and_limited_with_its_live_memory_intact);
cases!(on [standin]: a_trim_leaves_what_queued_work_may_use_and_says_so);
cases!(on [host]:
    only_open_pools_with_control_are_listed,
    a_killed_process_leaves_no_socket_though_its_fork_lives,
    a_forked_child_answers_for_its_own_pools_alone,
    bad_silent_and_endless_requests_leave_the_pool_working_and_no_descriptor,
    a_stopped_process_is_named_and_later_ignores_the_request_that_was_given_up,
    another_user_is_neither_answered_nor_trusted,
    pools_close_while_they_are_being_trimmed,
);

const NOBODY: u32 = 65534;

#[track_caller]
fn start(orders: &str) -> Peer {
    become_one_if_started_so();
    program::start(&[], orders)
}

fn act(program: &Peer, action: Action) -> Result<PoolStatus> {
    Ok(send_to_process(program.pid(), action, None)?.remove(0).pools?[0])
}

pub fn set_limit(program: &Peer, mebibytes: Option<u64>) -> Result<PoolStatus> {
    act(program, Action::Limit(mebibytes.map(|count| Size::Bytes(count * MIB))))
}

/// A socket that has been given to `connect` or `bind`.
fn socket(name: &str, call: unsafe extern "C" fn(i32, *const libc::sockaddr, u32) -> i32) -> OwnedFd {
    let address = [&(libc::AF_UNIX as u16).to_ne_bytes()[..], &[0], name.as_bytes()].concat();
    // SAFETY: the descriptor is new, and the pointer is to that many bytes.
    unsafe {
        let socket = OwnedFd::from_raw_fd(libc::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET, 0));
        assert_eq!(call(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as _), 0);
        socket
    }
}

fn send(socket: &OwnedFd, bytes: &[u8]) -> bool {
    // SAFETY: the pointer is to that many bytes.
    unsafe { libc::send(socket.as_raw_fd(), bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL) >= 0 }
}

/// Empty if the other end has hung up.
fn receive(socket: &OwnedFd) -> Vec<u8> {
    let mut bytes = vec![0; 1000];
    // SAFETY: the pointer is to that many bytes.
    let len = unsafe { libc::recv(socket.as_raw_fd(), bytes.as_mut_ptr().cast(), bytes.len(), 0) };
    bytes[..len.max(0) as usize].to_vec()
}

/// A request for an action of this number, on all devices.
fn request(action: u64, value: u64) -> Vec<u8> {
    [*b"ebbctrl1", 1u64.to_ne_bytes(), action.to_ne_bytes(), value.to_ne_bytes(), [0xFF; 8]].concat()
}

fn a_pool_is_listed_trimmed_and_limited_with_its_live_memory_intact() {
    let (mut first, second) = (start("never, keep 4, use 64"), start("never, use 32"));
    let figures = |pool: PoolStatus| [pool.live_bytes, pool.held_bytes, pool.released_bytes].map(|bytes| bytes / MIB);
    let mut expected = [(first.pid(), [4, 68, 0]), (second.pid(), [0, 32, 0])];
    expected.sort();
    assert_eq!(Vec::from_iter(listed().into_iter().map(|(pid, pool)| (pid, figures(pool)))), expected);
    assert_eq!(figures(act(&first, Action::Trim).unwrap()), [4, 4, 64]);
    assert_eq!(act(&second, Action::List).unwrap().held_bytes, 32 * MIB);

    carry_out(&mut first, "use 64");
    let limited = set_limit(&first, Some(16)).unwrap();
    assert!(limited.limit_bytes == Some(16 * MIB) && limited.held_bytes <= 16 * MIB, "{limited:?}");
    assert_fails(set_limit(&first, Some(1)), "no room for one page");
    assert_fails(act(&first, Action::Limit(Some(Size::Share(2.0)))), "from 0% to 100%");
    assert!(first.ask("use 64").contains("limit 16"));
    assert_eq!(set_limit(&first, None).unwrap().limit_bytes, None);
    carry_out(&mut first, "use 64, intact");
    first.exit();
}

fn a_trim_leaves_what_queued_work_may_use_and_says_so() {
    let mut program = start("never, use 64, stall");
    let outcome =
        |program: &Peer| act(program, Action::Trim).map(|pool| (pool.released_bytes, pool.pending_bytes)).unwrap();
    assert_eq!(outcome(&program), (0, 64 * MIB));
    carry_out(&mut program, "synchronize");
    assert_eq!(outcome(&program), (64 * MIB, 0));
}

fn only_open_pools_with_control_are_listed() {
    let (off, _closed, open) = (start("off, use 2"), start("open, use 2, close"), start("open"));
    assert_eq!(Vec::from_iter(listed().into_iter().map(|(pid, _)| pid)), [open.pid()]);
    assert!(sockets_of(off.pid()).is_empty() && send_to_process(off.pid(), Action::Trim, None).unwrap().is_empty());
}

fn a_killed_process_leaves_no_socket_though_its_fork_lives() {
    let mut program = start("open, fork");
    assert_eq!(sockets_of(program.pid()).len(), 1);
    program.kill();
    wait_until(|| sockets_of(program.pid()).is_empty());
    assert!(list_pools().unwrap().is_empty());
}

fn a_forked_child_answers_for_its_own_pools_alone() {
    let with_limit = |limit| Pool::builder(&Device::host().unwrap()).limit(limit).build().unwrap();
    let limits = || Vec::from_iter(listed().into_iter().map(|(pid, pool)| (pid, pool.limit_bytes.unwrap())));
    let parent = (std::process::id(), 8 * MIB);
    let _pool = child::forked(with_limit(parent.1), |inherited| {
        let (_own, mut expected) = (with_limit(4 * MIB), [parent, (std::process::id(), 4 * MIB)]);
        drop(inherited);
        expected.sort();
        assert_eq!(limits(), expected);
    });
    assert_eq!(limits(), [parent]);
}

fn bad_silent_and_endless_requests_leave_the_pool_working_and_no_descriptor() {
    let mut program = start("open, keep 4, repeat 8");
    let (name, files) = (sockets_of(program.pid()).remove(0), program.ask("files").parse::<usize>().unwrap());
    let call = || socket(&name, libc::connect);
    for bad in
        [&b"?"[..], &[0xFF; 40], &[1; 100_000], &request(9, 0), &request(0, 0)[..39], &request(4, f64::NAN.to_bits())]
    {
        let socket = call();
        assert!(send(&socket, bad));
        assert_eq!(receive(&socket)[8], 1, "that is no refusal");
    }
    let endless = call();
    while send(&endless, &request(1, 0)) {}
    let unread = Vec::from_iter((0..50).map(|_| call()).inspect(|socket| _ = send(socket, &request(0, 0))));
    let silent = Vec::from_iter((0..100).map(|_| call()));
    assert_eq!(act(&program, Action::List).unwrap().limit_bytes, None);
    assert!(program.ask("files").parse::<usize>().unwrap() <= files + 48);
    assert!(silent.iter().all(|socket| receive(socket).is_empty()));
    wait_until(|| program.ask("files") == files.to_string());
    drop(unread);
    assert_eq!([program.ask("failures"), program.ask("intact")], ["0", "ok"]);
}

fn a_stopped_process_is_named_and_later_ignores_the_request_that_was_given_up() {
    let (stopped, _running) = (start("open"), start("open"));
    program::stop(&stopped);
    assert!(send(&socket(&sockets_of(stopped.pid())[0], libc::connect), &request(3, 8 * MIB)));
    let (late, answered): (Vec<_>, Vec<_>) =
        list_pools().unwrap().into_iter().partition(|answer| answer.pid == stopped.pid());
    assert_fails(late[0].pools.clone(), "may be stopped");
    assert!(answered[0].pools.is_ok());
    program::resume(&stopped);
    assert_eq!(act(&stopped, Action::List).unwrap().limit_bytes, None);
}

fn another_user_is_neither_answered_nor_trusted() {
    let program = start("open");
    let name = sockets_of(program.pid()).remove(0);
    let is_answered = || {
        Some(socket(&name, libc::connect))
            .is_some_and(|socket| send(&socket, &request(0, 0)) && !receive(&socket).is_empty())
    };
    assert!(is_answered());
    // SAFETY: it takes no argument.
    if unsafe { libc::geteuid() } != 0 {
        return;
    }
    let listener = socket(&format!("{}-0000000000000000", name.rsplit_once('-').unwrap().0), libc::bind);
    child::forked((), |()| {
        // SAFETY: they take no pointer. A socket's user is the one that made it listen.
        unsafe { assert_eq!([libc::setuid(NOBODY), libc::listen(listener.as_raw_fd(), 9)], [0, 0]) };
        assert!(!is_answered());
    });
    assert_eq!(list_pools().unwrap().len(), 1);
    // SAFETY: the descriptor is new, and the pointers are optional.
    let call =
        unsafe { OwnedFd::from_raw_fd(libc::accept(listener.as_raw_fd(), std::ptr::null_mut(), std::ptr::null_mut())) };
    assert_eq!(receive(&call), [], "it was sent a request");
}

fn pools_close_while_they_are_being_trimmed() {
    let device = Device::host().unwrap();
    let stream = Stream::new(&device).unwrap();
    thread::scope(|threads| {
        let trimmer = threads.spawn(|| {
            let trim = || send_to_process(std::process::id(), Action::Trim, None).unwrap();
            std::iter::repeat_with(trim).flatten().flat_map(|answer| answer.pools.unwrap()).nth(50)
        });
        while !trimmer.is_finished() {
            let pools = [(); 4].map(|()| Pool::new(&device).unwrap());
            pools.iter().for_each(|pool| pool.free(pool.allocate(64 * MIB, &stream).unwrap(), &stream).unwrap());
        }
    });
    assert!(listed().is_empty() && device.memory().unwrap().free_bytes >= 256 << 30);
}
