//! A request and its answer, as 64-bit words. The first says which release wrote the others.

use crate::base::{Error, Result};
use crate::driver::Backend;
use crate::ipc::handle::BACKENDS;
use crate::ipc::message::{unexpected, words};
use crate::ipc::socket::MOST_BYTES;
use crate::size::Size;

/// Its last byte is the version of these messages.
const MAGIC: u64 = u64::from_ne_bytes(*b"ebbctrl1");
const NONE: u64 = u64::MAX;

const STATUS_WORDS: usize = 10;
/// The most that one answer has room for.
pub(super) const MOST_POOLS: usize = (MOST_BYTES / size_of::<u64>() - 2) / STATUS_WORDS;

/// What to do to a process's pools.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    /// Nothing.
    List,
    /// Release all that is free.
    Trim,
    /// Change the limit or remove it, and trim down to it.
    Limit(Option<Size>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Request {
    /// For the pools on `device`, by that process's numbers, or for all.
    Act { action: Action, device: Option<u32> },
    /// For the pools on `gpu`, other than the one that asks.
    GiveBack { gpu: u128, asker: u64 },
}

impl Request {
    pub fn encode(self) -> Vec<u8> {
        let words = match self {
            Self::Act { action, device } => {
                let (kind, value) = match action {
                    Action::List => (0, 0),
                    Action::Trim => (1, 0),
                    Action::Limit(None) => (2, 0),
                    Action::Limit(Some(Size::Bytes(bytes))) => (3, bytes),
                    Action::Limit(Some(Size::Share(share))) => (4, share.to_bits()),
                };
                [MAGIC, 1, kind, value, device.map_or(NONE, u64::from)]
            }
            Self::GiveBack { gpu, asker } => [MAGIC, 2, (gpu >> 64) as u64, gpu as u64, asker],
        };
        bytemuck::cast_slice(&words).to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match words(bytes)[..] {
            [MAGIC, 1, kind, value, device] => {
                let action = match kind {
                    0 => Action::List,
                    1 => Action::Trim,
                    2 => Action::Limit(None),
                    3 => Action::Limit(Some(Size::Bytes(value))),
                    4 => Action::Limit(Some(Size::Share(f64::from_bits(value)))),
                    _ => return Err(unexpected()),
                };
                Ok(Self::Act {
                    action,
                    device: optional(device).map(u32::try_from).transpose().map_err(|_| unexpected())?,
                })
            }
            [MAGIC, 2, high, low, asker] => Ok(Self::GiveBack { gpu: join(high, low), asker }),
            _ => Err(unexpected()),
        }
    }
}

/// One pool, once a request is over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolStatus {
    /// The kind of its memory.
    pub backend: Backend,
    /// The number that its own process has for the GPU, or 0.
    pub device: u32,
    /// The GPU's UUID.
    pub gpu: Option<u128>,
    /// Handed out, and not yet freed.
    pub live_bytes: u64,
    /// Taken from the driver, or from upstream.
    pub held_bytes: u64,
    /// The most that it may hold.
    pub limit_bytes: Option<u64>,
    /// What a trim or a new limit has released.
    pub released_bytes: u64,
    /// What that had to leave, as queued work may still use it.
    pub pending_bytes: u64,
}

impl PoolStatus {
    fn encode(&self) -> [u64; STATUS_WORDS] {
        let backend = BACKENDS.iter().position(|&backend| backend == self.backend).unwrap_or_default() as u64;
        let (gpu, limit) = (self.gpu.unwrap_or(0), self.limit_bytes.unwrap_or(NONE));
        let Self { live_bytes: live, held_bytes: held, released_bytes: released, pending_bytes: pending, .. } = *self;
        let has_gpu = self.gpu.is_some().into();
        [backend, self.device.into(), has_gpu, (gpu >> 64) as u64, gpu as u64, live, held, limit, released, pending]
    }

    fn decode(words: &[u64]) -> Option<Self> {
        let [backend, device, has_gpu, high, low, live_bytes, held_bytes, limit, released_bytes, pending_bytes] =
            *words
        else {
            return None;
        };
        let (backend, device) = (*BACKENDS.get(backend as usize)?, device.try_into().ok()?);
        let (gpu, limit_bytes) = ((has_gpu != 0).then(|| join(high, low)), optional(limit));
        Some(Self { backend, device, gpu, live_bytes, held_bytes, limit_bytes, released_bytes, pending_bytes })
    }
}

pub(super) fn encode_answer(outcome: Result<Vec<PoolStatus>>) -> Vec<u8> {
    let (kind, rest) = match outcome {
        Ok(pools) => (0, pools.iter().flat_map(PoolStatus::encode).flat_map(u64::to_ne_bytes).collect()),
        Err(Error::InvalidArgument(why)) => (1, why.into_bytes()),
        Err(error) => (2, error.to_string().into_bytes()),
    };
    [bytemuck::cast_slice(&[MAGIC, kind]), &rest[..]].concat()
}

/// An error's text is the other process's, and may hold any character.
pub(super) fn decode_answer(bytes: &[u8]) -> Result<Vec<PoolStatus>> {
    let text = || String::from_utf8_lossy(&bytes[2 * size_of::<u64>()..]).into_owned();
    match &words(bytes)[..] {
        [MAGIC, 0, pools @ ..] => {
            pools.chunks(STATUS_WORDS).map(PoolStatus::decode).collect::<Option<_>>().ok_or_else(unexpected)
        }
        [MAGIC, 1, ..] => Err(Error::InvalidArgument(text())),
        [MAGIC, 2, ..] => Err(Error::Unavailable(text())),
        _ => Err(unexpected()),
    }
}

fn optional(word: u64) -> Option<u64> {
    (word != NONE).then_some(word)
}

fn join(high: u64, low: u64) -> u128 {
    u128::from(high) << 64 | u128::from(low)
}
