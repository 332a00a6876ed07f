//! A second process with a pool of its own, which imports and exports as a case tells it to, one line at a time.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use ebbpool::{Device, Import, IpcHandle, Pool, PoolBuilder, Release, Result, SharedBuffer, Stream};

use crate::child;

const IS_PEER: &str = "EBBPOOL_TEST_PEER";

/// A pool that releases nothing by itself, and a stream. A case calls this first, as its peers never come back from it.
pub fn start(settings: impl FnOnce(PoolBuilder) -> PoolBuilder) -> (Pool, Stream) {
    let device = if child::is_on_host() { Device::host() } else { Device::cuda(0) }.unwrap();
    let (builder, stream) = (Pool::builder(&device).release(Release::Never), Stream::new(&device).unwrap());
    if is_peer() {
        obey(&builder.build().unwrap(), &stream);
    }
    (settings(builder).build().unwrap(), stream)
}

pub fn is_peer() -> bool {
    env::var_os(IS_PEER).is_some()
}

pub fn filled(pool: &Pool, size: u64, byte: u8, stream: &Stream) -> SharedBuffer<u8> {
    let mut buffer = pool.buffer(size as usize, stream).unwrap();
    buffer.fill(byte, stream).unwrap();
    buffer.into_shared()
}

/// The values in a sample of its bytes that has both ends, and some of each page.
pub fn values<R: ebbpool::Resource>(buffer: &SharedBuffer<u8, R>, stream: &Stream) -> Vec<u8> {
    let places = (0..buffer.len()).step_by(1 << 20).chain(buffer.len().checked_sub(1));
    let values = places.flat_map(|at| buffer.view(at..=at).unwrap().to_vec(stream).unwrap());
    BTreeSet::from_iter(values).into_iter().collect()
}

pub fn open_files() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Lets this process open only `more` descriptors, or as many as it may.
pub fn limit_files(more: Option<usize>) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are to a local, and asking for a descriptor's flags changes nothing.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        let first_refused = more.and_then(|more| (0..).filter(|&raw| libc::fcntl(raw, libc::F_GETFD) < 0).nth(more));
        limit.rlim_cur = first_refused.map_or(limit.rlim_max, |raw| raw as _);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
    }
}

fn encode(handle: IpcHandle) -> String {
    handle.to_bytes().map(|byte| byte.to_string()).join(",")
}

fn decode(text: &str) -> IpcHandle {
    IpcHandle::from_bytes(&Vec::from_iter(text.split(',').map(|byte| byte.parse().unwrap()))).unwrap()
}

/// Gives `answer` each order and its argument, and exits after the last.
pub fn take_orders(mut answer: impl FnMut(&UnixStream, &str, &str) -> Result<String>) -> ! {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    for line in BufReader::new(&socket).lines().map_while(|line| line.ok()) {
        let (order, argument) = line.split_once(' ').unwrap_or((&line, ""));
        writeln!(&socket, "{}", answer(&socket, order, argument).unwrap_or_else(|error| error.to_string())).unwrap();
    }
    std::process::exit(0)
}

fn obey(pool: &Pool, stream: &Stream) -> ! {
    let mut imports: Vec<SharedBuffer<u8, Import>> = Vec::new();
    take_orders(|socket, order, argument| match order {
        "import" => pool.import_ipc(decode(argument), stream).map(|new| imports.push(new)).map(|()| "ok".into()),
        "export" => pool.export_ipc(&filled(pool, argument.parse().unwrap(), 9, stream), stream).map(encode),
        "values" => Ok(format!("{:?}", Vec::from_iter(imports.iter().flat_map(|one| values(one, stream))))),
        "addresses" => {
            Ok(format!("{:?}", Vec::from_iter(imports.iter().map(|one| one.address() - imports[0].address()))))
        }
        "fill" => imports
            .iter()
            .try_for_each(|one| {
                // SAFETY: the buffer is live, and the case does not use it meanwhile.
                unsafe { stream.fill(one.address_mut_on(stream)?, one.len() as u64, argument.parse().unwrap()) }
            })
            .and_then(|()| stream.synchronize())
            .map(|()| "ok".into()),
        "close" => Ok(imports.drain(..).count().to_string()),
        "files" => Ok(open_files().to_string()),
        "limit" => {
            limit_files(argument.parse().ok());
            Ok("ok".into())
        }
        "fork" => Ok(fork_and_linger(socket, || imports.clear()).to_string()),
        "exec" => panic!("{}", Command::new("sh").args(["-c", "echo ok >&0; read order"]).exec()),
        _ => panic!("{order}"),
    })
}

/// The child does `first`, and lives for as long as the case keeps its end of `socket`.
pub fn fork_and_linger(socket: &UnixStream, first: impl FnOnce()) -> bool {
    // SAFETY: the child only waits for a hang-up, and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            first();
            libc::poll(&mut libc::pollfd { fd: socket.as_raw_fd(), events: 0, revents: 0 }, 1, 60_000);
            libc::_exit(0);
        }
        child > 0
    }
}

pub struct Peer {
    process: Child,
    socket: BufReader<UnixStream>,
}

impl Peer {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(variables: &[(&str, &str)]) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(env::args_os().skip(1)).env(IS_PEER, "1").stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        again.envs(variables.iter().copied());
        Self { process: again.spawn().unwrap(), socket: BufReader::new(ours) }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn ask(&mut self, order: &str) -> String {
        self.tell(order);
        self.answer()
    }

    pub fn tell(&mut self, order: &str) {
        writeln!(self.socket.get_ref(), "{order}").unwrap();
    }

    pub fn answer(&mut self) -> String {
        let mut answer = String::new();
        self.socket.read_line(&mut answer).unwrap();
        answer.trim_end().into()
    }

    /// "ok", or the error.
    pub fn try_import(&mut self, handle: IpcHandle) -> String {
        self.ask(&format!("import {}", encode(handle)))
    }

    #[track_caller]
    pub fn import(&mut self, handle: IpcHandle) {
        assert_eq!(self.try_import(handle), "ok");
    }

    /// Of `size` nines, to which the peer keeps no other reference.
    pub fn export(&mut self, size: u64) -> IpcHandle {
        decode(&self.ask(&format!("export {size}")))
    }

    pub fn kill(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }

    /// Has it exit, with whatever it still has open.
    pub fn exit(&mut self) {
        self.socket.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}
