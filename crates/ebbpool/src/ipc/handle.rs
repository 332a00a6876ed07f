//! The bytes that name one export to another process.

use std::hash::{BuildHasher, RandomState};

use crate::base::{Clock, Error, Result};
use crate::driver::Backend;

/// Its last byte is the version of these bytes, and of the messages on the socket.
const MAGIC: [u8; 8] = *b"ebbpool1";
pub(super) const BACKENDS: [Backend; 3] = [Backend::Cuda, Backend::Host, Backend::Sim];

/// Names one process's socket. The random part tells it from an earlier process of the same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub pid: u64,
    pub nonce: u64,
}

impl Address {
    pub fn for_this_process() -> Self {
        Self { pid: std::process::id().into(), nonce: random() }
    }

    pub fn name(self) -> String {
        format!("ebbpool-{}-{:016x}", self.pid, self.nonce)
    }
}

/// A number that no other call gives, in all likelihood. It is no secret.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), Clock::Real.now()))
}

/// Names memory to another process of the same user, which passes it to [`Pool::import_ipc`](crate::Pool::import_ipc).
/// Send its [bytes](Self::to_bytes) there by any means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IpcHandle {
    pub(super) address: Address,
    pub(super) backend: Backend,
    /// Names the memory.
    pub(super) id: u64,
    /// Tells apart the exports of that memory.
    pub(super) serial: u64,
    /// Exports of one epoch have the same physical handles at the same addresses.
    pub(super) epoch: u64,
}

impl IpcHandle {
    /// The length of its bytes, which is that of a `cudaIpcMemHandle_t`.
    pub const SIZE: usize = 64;

    /// What to send.
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let backend = BACKENDS.iter().position(|&backend| backend == self.backend).unwrap_or_default() as u64;
        let Address { pid, nonce } = self.address;
        bytemuck::cast([u64::from_ne_bytes(MAGIC), pid, nonce, backend, self.id, self.serial, self.epoch, 0])
    }

    /// The handle that gave these bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let foreign =
            || Error::InvalidArgument(format!("these {} bytes are not an IPC handle of ebbpool", bytes.len()));
        let [magic, pid, nonce, backend, id, serial, epoch, _]: [u64; 8] =
            bytemuck::try_pod_read_unaligned(bytes).map_err(|_| foreign())?;
        if magic.to_ne_bytes() != MAGIC {
            let why = "this IPC handle is from another release of ebbpool: use the same one in both processes";
            return Err(if bytes.starts_with(&MAGIC[..7]) { Error::InvalidArgument(why.into()) } else { foreign() });
        }
        let backend = *BACKENDS.get(backend as usize).ok_or_else(foreign)?;
        Ok(Self { address: Address { pid, nonce }, backend, id, serial, epoch })
    }
}
