//! The importer's end of the socket. A process has one connection to each exporter, while it has any of its memory.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::handle::{Address, IpcHandle};
use super::message::{Reply, Request, failed, unexpected};
use super::socket::Socket;
use crate::base::descriptor::Descriptor;
use crate::base::{Error, Mutex, PerProcess, Range, Result, locked};
use crate::driver::ExportedHandle;

/// The pauses between two questions about the exporter's work double from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];

static CONNECTIONS: PerProcess<HashMap<Address, Weak<Connection>>> = PerProcess::new();

struct Connection {
    socket: Socket,
    address: Address,
    /// Held from a request until its reply.
    turn: Mutex<()>,
}

impl Connection {
    fn to(address: Address) -> Result<Arc<Self>> {
        if let Some(known) = CONNECTIONS.lock().get(&address).and_then(Weak::upgrade) {
            return Ok(known);
        }
        Descriptor::close_in_children()?;
        let socket = Socket::connect(&address.name())
            .map_err(|error| explain(address, "connecting to a Unix socket", &error))?;
        if !socket.peer().map_err(|error| failed("getsockopt", &error))?.is_same_user {
            let pid = address.pid;
            return Err(Error::InvalidArgument(format!(
                "the IPC handle is from another user's process ({pid}): only that user can import it"
            )));
        }
        let (new, mut all) = (Arc::new(Self { socket, address, turn: Mutex::default() }), CONNECTIONS.lock());
        all.retain(|_, connection| connection.strong_count() > 0);
        all.insert(address, Arc::downgrade(&new));
        Ok(new)
    }

    fn ask(&self, request: Request) -> Result<Reply> {
        let _turn = locked(&self.turn);
        self.socket.send(&request.encode(), &[]).map_err(|error| explain(self.address, "sendmsg", &error))?;
        let received = self.socket.receive().map_err(|error| explain(self.address, "recvmsg", &error))?;
        if received.bytes.is_empty() {
            return Err(explain(self.address, "recvmsg", &ErrorKind::ConnectionReset.into()));
        }
        Reply::decode(received)
    }
}

fn explain(Address { pid, .. }: Address, call: &'static str, error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::ConnectionRefused => Error::InvalidArgument(format!(
            "the IPC handle is stale: the process that exported it ({pid}) has ended, or is on another machine or in \
             another network namespace. Keep it running until the import is made"
        )),
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Error::Unavailable(format!(
            "the process that exported the memory ({pid}) has ended, or has no file descriptors left"
        )),
        _ => failed(call, error),
    }
}

/// Memory that the exporter keeps live, in the same handles, until this is dropped.
pub(super) struct Opened {
    connection: Arc<Connection>,
    handle: IpcHandle,
    range: Range,
    extent: Range,
}

impl Opened {
    pub fn new(handle: IpcHandle) -> Result<Self> {
        let connection = Connection::to(handle.address)?;
        match connection.ask(Request::Open { id: handle.id })? {
            Reply::Opened { range, extent } => Ok(Self { connection, handle, range, extent }),
            _ => Err(unexpected()),
        }
    }

    /// Its addresses in the exporter.
    pub fn range(&self) -> Range {
        self.range
    }

    /// Those of the whole handles that it is in.
    pub fn extent(&self) -> Range {
        self.extent
    }

    /// One or more of those handles, from `offset` bytes into the extent on.
    pub fn handles_from(&self, offset: u64) -> Result<Vec<ExportedHandle>> {
        match self.connection.ask(Request::Handles { id: self.handle.id, from: self.extent.at + offset })? {
            Reply::Handles(handles) if !handles.is_empty() => Ok(handles),
            _ => Err(unexpected()),
        }
    }

    /// Waits for the work that was queued before the export. It polls, so that neither side holds up other imports.
    ///
    /// Its success uses up the export, so nothing that can fail may come after it.
    pub fn await_earlier_work(&self) -> Result<()> {
        let ([mut pause, longest], IpcHandle { id, serial, .. }) = (PAUSES, self.handle);
        loop {
            match self.connection.ask(Request::IsReady { id, serial })? {
                Reply::Ready(true) => return Ok(()),
                Reply::Ready(false) => std::thread::sleep(pause),
                _ => return Err(unexpected()),
            }
            pause = longest.min(2 * pause);
        }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // An exporter that has ended has nothing to be told.
        let _ = self.connection.socket.send(&Request::Close { id: self.handle.id }.encode(), &[]);
    }
}
