//! The exporter's socket, and its two threads. All three start with the first export, and last as long as the process.
//!
//! One thread answers requests, and waits for nothing but a pool's state lock. The other drops the leases, as an owner's
//! destructor may wait for a lock that an importing thread holds, such as Python's. The table's lock comes after a pool's.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use super::exports::{EarlierWork, Exports, Lease, Owner, Pages, stale};
use super::handle::{Address, IpcHandle};
use super::message::{Reply, Request, failed};
use super::socket::{Listener, MOST_FILES, Socket, new_counter};
use crate::base::clock::{start_thread, unless_exiting};
use crate::base::descriptor::{Descriptor, poll};
use crate::base::{Error, Mutex, PerProcess, Range, Result, locked};
use crate::stream::Stream;

/// How long the driver may take to stop the kernels of a process that is ending. One that has called `exec` never ends.
const LONGEST_EXIT: Duration = Duration::from_secs(5);
/// What it is given where the system cannot say when a process has ended.
const ASSUMED_EXIT: Duration = Duration::from_millis(500);
/// How often it is asked whether such a process has ended.
const EXIT_POLL: Duration = Duration::from_millis(2);
/// How long `ipc_collect` waits. Its caller may hold a lock that a destructor needs.
const LONGEST_COLLECTION: Duration = Duration::from_secs(1);

static SERVER: PerProcess<Option<Arc<Server>>> = PerProcess::new();

/// Exports the live `range` of `pages`, which `owner` keeps so. An import waits for the work now queued on `stream`.
pub(crate) fn export(owner: &Owner, pages: &Arc<dyn Pages>, range: Range, stream: &Stream) -> Result<IpcHandle> {
    pages.extent(range)?;
    let (work, server) = (EarlierWork::on(stream)?, Server::get_or_start()?);
    let (id, serial) = locked(&server.exports).add(owner, Arc::downgrade(pages), range, work);
    Ok(IpcHandle { address: server.address, backend: stream.device().backend(), id, serial, epoch: pages.epoch() })
}

/// The exported memory that another process has, or has yet to import.
pub(crate) fn ranges_in_use() -> Vec<Range> {
    Server::get().map(|server| locked(&server.exports).ranges_in_use()).unwrap_or_default()
}

/// Stops keeping memory for an export of this process that nobody has imported, and says whether it was one.
pub fn ipc_cancel(handle: IpcHandle) -> bool {
    let server = Server::get().filter(|server| server.address == handle.address);
    server.and_then(|server| locked(&server.exports).take_unopened(handle.id, handle.serial)).is_some()
}

/// Waits, for up to a second, until this process has let go of what its importers have closed so far, and of what those
/// had that have ended.
///
/// That happens by itself within moments. A trim calls this, and so does a request that would otherwise fail.
pub fn ipc_collect() {
    let (Some(server), (done, is_done)) = (Server::get(), mpsc::channel()) else { return };
    locked(&server.collections).push(done);
    // SAFETY: it takes no pointer.
    unsafe { libc::eventfd_write(server.wake.raw(), 1) };
    let _ = is_done.recv_timeout(LONGEST_COLLECTION);
}

type Garbage = Box<dyn Send>;

struct Server {
    address: Address,
    exports: Mutex<Exports>,
    /// Each is dropped after the leases that had been given up when it was added.
    collections: Mutex<Vec<Sender<()>>>,
    wake: Descriptor,
    garbage: Sender<Garbage>,
}

/// One importing process.
struct Session {
    socket: Socket,
    pid: libc::pid_t,
    /// By id, one for each open import.
    leases: HashMap<u64, Vec<Lease>>,
}

/// An importer whose socket has closed. One that is killed may lose that before the driver has stopped its kernels, which
/// still write to the memory.
struct Ending {
    /// Readable once it has ended.
    process: Option<Descriptor>,
    deadline: Instant,
    /// Its leases, and then the collections that wait for them.
    garbage: Vec<Garbage>,
}

impl Ending {
    fn new(Session { pid, leases, .. }: Session) -> Self {
        // SAFETY: it gives a new descriptor.
        let process = unsafe { Descriptor::open(|| libc::syscall(libc::SYS_pidfd_open, pid, 0) as _) }.ok();
        let longest = match process {
            Some(_) => LONGEST_EXIT,
            // SAFETY: signal 0 only asks whether the process is there.
            None if pid > 0 && unsafe { libc::kill(pid, 0) } != 0 => Duration::ZERO,
            None => ASSUMED_EXIT,
        };
        Self { process, deadline: Instant::now() + longest, garbage: vec![Box::new(leases)] }
    }

    fn is_over(&self) -> bool {
        Instant::now() >= self.deadline || poll(&self.process, Some(Duration::ZERO)) == [true]
    }
}

impl Server {
    fn get() -> Option<Arc<Self>> {
        SERVER.lock().clone()
    }

    fn get_or_start() -> Result<Arc<Self>> {
        Descriptor::close_in_children()?;
        let mut known = SERVER.lock();
        known.clone().map_or_else(|| Self::start().inspect(|server| *known = Some(server.clone())), Ok)
    }

    fn start() -> Result<Arc<Self>> {
        let (address, (garbage, to_drop)) = (Address::for_this_process(), mpsc::channel::<Garbage>());
        let listener = Listener::new(&address.name()).map_err(|error| failed("listening on a Unix socket", &error))?;
        let wake = new_counter().map_err(|error| failed("eventfd", &error))?;
        let (exports, collections) = Default::default();
        let server = Arc::new(Self { address, exports, collections, wake, garbage });
        let serving = server.clone();
        start_thread("ebbpool-ipc-gc", move || to_drop.into_iter().for_each(dispose))
            .and_then(|_| start_thread("ebbpool-ipc", move || serving.serve(listener)))
            .map_err(|error| Error::Unavailable(format!("the threads that serve exports could not start: {error}")))?;
        Ok(server)
    }

    fn serve(&self, mut listener: Listener) {
        let (mut sessions, mut ending) = (Vec::<Session>::new(), Vec::<Ending>::new());
        loop {
            // These are taken before the poll, which so sees all that their callers could know of.
            let collections = std::mem::take(&mut *locked(&self.collections));
            let sockets = sessions.iter().map(|session| session.socket.descriptor());
            let timeout = (!collections.is_empty()).then_some(Duration::ZERO).or(ending.first().map(|_| EXIT_POLL));
            let mut is_readable =
                poll([&self.wake, listener.descriptor()].into_iter().chain(sockets), timeout).into_iter();
            let [is_woken, has_caller] = [(); 2].map(|()| is_readable.next() == Some(true));
            if is_woken {
                // SAFETY: the pointer is to a temporary.
                unsafe { libc::eventfd_read(self.wake.raw(), &mut 0) };
            }
            let has_ended = |session: &mut Session| is_readable.next() == Some(true) && !self.read_all(session);
            ending.extend(sessions.extract_if(.., has_ended).filter(|one| !one.leases.is_empty()).map(Ending::new));
            ending.extract_if(.., |one| one.is_over()).for_each(|one| self.discard(one.garbage));
            let caller = has_caller.then(|| listener.accept()).flatten();
            sessions.extend(caller.map(|(socket, pid)| Session { socket, pid, leases: HashMap::new() }));
            if !collections.is_empty() {
                ending.iter_mut().for_each(|one| one.garbage.push(Box::new(collections.clone())));
                self.discard(collections);
            }
        }
    }

    /// Takes in every `Close` that is waiting, and answers at most one other request, so that no process starves the rest.
    /// Says whether the session goes on. It does until the importer ends it, as that may still be using the memory.
    fn read_all(&self, session: &mut Session) -> bool {
        let request = loop {
            match session.socket.receive() {
                Ok(received) if received.bytes.is_empty() => return false,
                Ok(received) => match Request::decode(&received.bytes) {
                    Ok(Request::Close { id }) => self.close(session, id),
                    request => break request,
                },
                Err(error) => return error.kind() != ErrorKind::ConnectionReset,
            }
        };
        let exiting = || Err(Error::Unavailable("the exit has begun: keep it running until the import is made".into()));
        let outcome =
            request.and_then(|request| unless_exiting(|| self.answer(session, request)).unwrap_or_else(exiting));
        let send = |outcome| {
            let (bytes, files) = Reply::encode(outcome);
            session.socket.send(&bytes, &files)
        };
        if send(outcome).or_else(|error| send(Err(failed("sendmsg", &error)))).is_err() {
            session.socket.stop_sending();
        }
        true
    }

    fn answer(&self, session: &mut Session, request: Request) -> Result<Reply> {
        match request {
            Request::Open { id } => {
                let lease = locked(&self.exports).open(id)?;
                let (range, extent) = (lease.range(), lease.pages().and_then(|pages| pages.extent(lease.range())));
                session.leases.entry(id).or_default().push(lease);
                extent.map(|extent| Reply::Opened { range, extent }).inspect_err(|_| self.close(session, id))
            }
            Request::IsReady { id, serial } => {
                let mut exports = locked(&self.exports);
                let is_ready = exports.is_ready(id, serial)?;
                if is_ready {
                    self.discard(exports.take_unopened(id, serial));
                }
                Ok(Reply::Ready(is_ready))
            }
            Request::Handles { id, from } => {
                next_handles(session.leases.get(&id).and_then(|leases| leases.first()).ok_or_else(stale)?, from)
            }
            Request::Close { .. } => Err(stale()),
        }
    }

    fn close(&self, session: &mut Session, id: u64) {
        let Some(leases) = session.leases.get_mut(&id) else { return };
        self.discard(leases.pop());
        if leases.is_empty() {
            session.leases.remove(&id);
        }
    }

    fn discard(&self, garbage: impl Send + 'static) {
        // The other thread never ends.
        let _ = self.garbage.send(Box::new(garbage));
    }
}

/// As many as one message takes, or as there are descriptors for.
fn next_handles(lease: &Lease, mut from: u64) -> Result<Reply> {
    let (pages, mut handles) = (lease.pages()?, Vec::new());
    let extent = pages.extent(lease.range())?;
    while (extent.at..extent.end).contains(&from) && handles.len() < MOST_FILES {
        match pages.export(from) {
            Ok(handle) => {
                from += handle.len;
                handles.push(handle);
            }
            Err(error) if handles.is_empty() => return Err(error),
            Err(_) => break,
        }
    }
    Ok(Reply::Handles(handles))
}

fn dispose(garbage: Garbage) {
    let mut garbage = Some(garbage);
    // A destructor that panics has said so, and must not keep all later memory from coming back.
    unless_exiting(|| catch_unwind(AssertUnwindSafe(|| drop(garbage.take()))).is_ok());
    std::mem::forget(garbage);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The importer's own check comes first, so only a bare socket gets as far as the server's.
    #[test]
    fn only_the_same_user_gets_an_answer() {
        let (address, mut status) = (Server::get_or_start().unwrap().address, -1);
        let is_answered = || {
            let socket = Socket::connect(&address.name()).unwrap();
            let _ = socket.send(&Request::Open { id: 0 }.encode(), &[]);
            socket.receive().is_ok_and(|received| !received.bytes.is_empty())
        };
        assert!(is_answered());
        // SAFETY: the child uses only a socket of its own, and exits. The alarm ends it if it hangs.
        unsafe {
            if libc::geteuid() != 0 {
                return eprintln!("not root: there is no other user to try");
            }
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                libc::_exit((libc::setuid(65534) == 0 && is_answered()).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}
