//! Unix sockets that keep messages apart, carry file descriptors, and know who is at the other end.

use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::time::Duration;

use libc::{MSG_CMSG_CLOEXEC, MSG_DONTWAIT, SOCK_CLOEXEC, SOCK_NONBLOCK, SOL_SOCKET, c_int};

use crate::base::descriptor::{Descriptor, retry};

/// The most descriptors in one message. Neither process ever has more of them open for one import.
pub(super) const MOST_FILES: usize = 16;
/// A longer message is cut off.
pub(super) const MOST_BYTES: usize = 16 << 10;

/// A `cmsghdr` and its descriptors, which follow with no padding on 64-bit Linux.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    files: [RawFd; MOST_FILES],
}

/// The process at the other end.
#[derive(Clone, Copy)]
pub(super) struct Credentials {
    /// 0 if it is in a namespace that this process cannot see.
    pub pid: libc::pid_t,
    pub is_same_user: bool,
}

pub(super) struct Received {
    /// Empty if the peer has closed its end.
    pub bytes: Vec<u8>,
    /// Fewer than were sent, if this process has run out of descriptors.
    pub files: Vec<Descriptor>,
}

/// It never blocks, and nor do the sockets that it accepts. Its name is in the abstract namespace, so it leaves no file.
pub(super) struct Listener {
    socket: Socket,
    /// With no descriptor left, this makes room to turn a caller away, who would otherwise wait for ever.
    spare: Option<Descriptor>,
}

impl Listener {
    pub fn new(name: &str) -> io::Result<Self> {
        let (socket, spare) = (Socket::at(name, SOCK_NONBLOCK, libc::bind)?, Some(new_counter()?));
        // SAFETY: it takes no pointer.
        retry(|| unsafe { libc::listen(socket.0.raw(), libc::SOMAXCONN) } as _).map(|_| Self { socket, spare })
    }

    /// Readable while a caller waits.
    pub fn descriptor(&self) -> &Descriptor {
        self.socket.descriptor()
    }

    /// The next caller and its process id, if it is this process's user.
    pub fn accept(&mut self) -> Option<(Socket, libc::pid_t)> {
        let socket = self.socket.accept().inspect_err(|error| {
            if error.kind() != ErrorKind::WouldBlock {
                drop(self.spare.take());
                if self.socket.accept().is_err() {
                    std::thread::sleep(Duration::from_millis(10));
                }
                self.spare = new_counter().ok();
            }
        });
        let socket = socket.ok()?;
        let pid = socket.peer().ok().filter(|peer| peer.is_same_user)?.pid;
        Some((socket, pid))
    }
}

pub(super) fn new_counter() -> io::Result<Descriptor> {
    // SAFETY: it gives a new descriptor.
    unsafe { Descriptor::open(|| libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }
}

pub(super) struct Socket(Descriptor);

impl Socket {
    pub fn connect(name: &str) -> io::Result<Self> {
        Self::at(name, 0, libc::connect)
    }

    /// Neither this nor any later call on the socket waits.
    pub fn connect_nonblocking(name: &str) -> io::Result<Self> {
        Self::at(name, SOCK_NONBLOCK, libc::connect)
    }

    /// A new socket, given to `bind` or `connect`.
    fn at(
        name: &str,
        flags: c_int,
        call: unsafe extern "C" fn(c_int, *const libc::sockaddr, libc::socklen_t) -> c_int,
    ) -> io::Result<Self> {
        let mut at = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; 108] };
        at.sun_path[1..].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        let len = std::mem::offset_of!(libc::sockaddr_un, sun_path) + at.sun_path.len().min(1 + name.len());
        // SAFETY: `socket` gives a new descriptor, and the pointer is to an address of at least that length.
        unsafe {
            let new = Descriptor::open(|| libc::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0))?;
            retry(|| call(new.raw(), (&raw const at).cast(), len as _) as _).map(|_| Self(new))
        }
    }

    fn accept(&self) -> io::Result<Self> {
        // SAFETY: it gives a new descriptor, and the pointers are optional.
        unsafe {
            Descriptor::open(|| libc::accept4(self.0.raw(), null_mut(), null_mut(), SOCK_CLOEXEC | SOCK_NONBLOCK))
        }
        .map(Self)
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.0
    }

    /// As the kernel saw them when the connection was made.
    pub fn peer(&self) -> io::Result<Credentials> {
        let (mut peer, mut len) = (libc::ucred { pid: 0, uid: !0, gid: !0 }, size_of::<libc::ucred>() as _);
        // SAFETY: the pointers are to locals, and the length is the structure's.
        unsafe {
            retry(|| {
                libc::getsockopt(self.0.raw(), SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len) as _
            })?;
            Ok(Credentials { pid: peer.pid, is_same_user: peer.uid == libc::geteuid() })
        }
    }

    /// Sends one message, whole or not at all, with up to `MOST_FILES` descriptors.
    pub fn send(&self, bytes: &[u8], files: &[Descriptor]) -> io::Result<()> {
        let mut part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let (mut message, mut rights) = blank(&mut part);
        if !files.is_empty() {
            rights.files[..files.len()].iter_mut().zip(files).for_each(|(to, file)| *to = file.raw());
            let len = size_of::<libc::cmsghdr>() + files.len() * size_of::<RawFd>();
            (rights.header.cmsg_len, rights.header.cmsg_level, rights.header.cmsg_type) =
                (len as _, SOL_SOCKET, libc::SCM_RIGHTS);
            (message.msg_control, message.msg_controllen) = ((&raw mut rights).cast(), len.next_multiple_of(8) as _);
        }
        // SAFETY: the message points at locals and at `bytes`, with their lengths, and the call only reads them.
        retry(|| unsafe { libc::sendmsg(self.0.raw(), &message, libc::MSG_NOSIGNAL) }).map(drop)
    }

    pub fn receive(&self) -> io::Result<Received> {
        let mut bytes = vec![0; MOST_BYTES];
        let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let (mut message, mut rights) = blank(&mut part);
        (message.msg_control, message.msg_controllen) = ((&raw mut rights).cast(), size_of::<Rights>() as _);
        let (socket, mut received) = (self.0.raw(), 0);
        // SAFETY: it writes nothing. It does the waiting, and leaves the message and its descriptors where they are.
        retry(|| unsafe { libc::recv(socket, null_mut(), 0, libc::MSG_PEEK) })?;
        let take = || {
            // SAFETY: the message points at locals, with their lengths.
            received = retry(|| unsafe { libc::recvmsg(socket, &mut message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) })?;
            let has_files = (rights.header.cmsg_level, rights.header.cmsg_type) == (SOL_SOCKET, libc::SCM_RIGHTS);
            let len = if has_files { rights.header.cmsg_len - size_of::<libc::cmsghdr>() } else { 0 };
            Ok(rights.files.into_iter().take(len / size_of::<RawFd>()))
        };
        // SAFETY: the kernel makes these descriptors for us, and the call does not wait.
        let files = unsafe { Descriptor::open_all(take) }?;
        bytes.truncate(received);
        Ok(Received { bytes, files })
    }

    /// Tells the peer that no more messages will come. Its own still arrive.
    pub fn stop_sending(&self) {
        // SAFETY: it takes no pointer.
        unsafe { libc::shutdown(self.0.raw(), libc::SHUT_WR) };
    }
}

/// A message of one `part`, and room for descriptors that it does not point at yet.
fn blank(part: &mut libc::iovec) -> (libc::msghdr, Rights) {
    // SAFETY: both are plain C structures, for which zeros mean nothing.
    let (mut message, rights): (libc::msghdr, Rights) = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (part, 1);
    (message, rights)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Device;
    use crate::ipc::handle::Address;

    #[test]
    fn a_child_has_no_handle_that_was_on_its_way_at_the_fork() {
        Descriptor::close_in_children().unwrap();
        let (name, device, mut status) = (Address::for_this_process().name(), Device::host().unwrap(), -1);
        let (mut listener, receiver) = (Listener::new(&name).unwrap(), Socket::connect(&name).unwrap());
        let sent = [device.driver().export(&device.driver().create(2 << 20, true).unwrap()).unwrap().file];
        listener.accept().unwrap().0.send(b"handle", &sent).unwrap();
        let Received { bytes, files } = receiver.receive().unwrap();
        // SAFETY: asking for a descriptor's flags changes nothing.
        let open =
            || sent.iter().chain(&files).filter(|file| unsafe { libc::fcntl(file.raw(), libc::F_GETFD) } >= 0).count();
        // SAFETY: the child only counts, and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(open() as _);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((&bytes[..], open(), status), (&b"handle"[..], 2, 0));
    }
}
