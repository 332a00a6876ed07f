//! What goes over the socket: 64-bit words, of which the first says what the others are.

use std::io;

use super::socket::Received;
use crate::base::descriptor::Descriptor;
use crate::base::{Error, Range, Result};
use crate::driver::ExportedHandle;

/// Each names an export by its `id`. All but `Close` get one reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    /// Keeps the memory until a `Close`. The reply is `Opened`.
    Open { id: u64 },
    /// Whether the work before that export is over. The reply is `Ready`. A yes completes the import, and so ends
    /// the export's own reference.
    IsReady { id: u64, serial: u64 },
    /// The next few physical handles, from the exporter's address `from` on. The reply is `Handles`.
    Handles { id: u64, from: u64 },
    /// Undoes one `Open`.
    Close { id: u64 },
}

impl Request {
    pub fn encode(self) -> [u8; 24] {
        bytemuck::cast(match self {
            Self::Open { id } => [1, id, 0],
            Self::IsReady { id, serial } => [2, id, serial],
            Self::Handles { id, from } => [3, id, from],
            Self::Close { id } => [4, id, 0],
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match words(bytes)[..] {
            [1, id, _] => Ok(Self::Open { id }),
            [2, id, serial] => Ok(Self::IsReady { id, serial }),
            [3, id, from] => Ok(Self::Handles { id, from }),
            [4, id, _] => Ok(Self::Close { id }),
            _ => Err(unexpected()),
        }
    }
}

pub(super) enum Reply {
    /// The exporter's addresses of the memory, and of the whole handles that it is in.
    Opened {
        range: Range,
        extent: Range,
    },
    Ready(bool),
    Handles(Vec<ExportedHandle>),
}

/// The first word of a reply that has an error's text after it.
const INVALID_ARGUMENT: u64 = u64::MAX;
const UNAVAILABLE: u64 = u64::MAX - 1;

impl Reply {
    pub fn encode(outcome: Result<Self>) -> (Vec<u8>, Vec<Descriptor>) {
        let (mut files, mut text) = (Vec::new(), String::new());
        let words = match outcome {
            Ok(Self::Opened { range, extent }) => vec![1, range.at, range.end, extent.at, extent.end],
            Ok(Self::Ready(is_ready)) => vec![2, is_ready.into()],
            Ok(Self::Handles(handles)) => {
                let places = handles.iter().flat_map(|handle| [handle.offset, handle.len]);
                let words = [3].into_iter().chain(places).collect();
                files.extend(handles.into_iter().map(|handle| handle.file));
                words
            }
            Err(Error::InvalidArgument(why)) => {
                text = why;
                vec![INVALID_ARGUMENT]
            }
            Err(error) => {
                text = format!("in the process that exported the memory, {error}");
                vec![UNAVAILABLE]
            }
        };
        ([bytemuck::cast_slice(&words), text.as_bytes()].concat(), files)
    }

    pub fn decode(Received { bytes, files }: Received) -> Result<Self> {
        let text = || String::from_utf8_lossy(&bytes[size_of::<u64>()..]).into_owned();
        match &words(&bytes)[..] {
            &[1, at, end, first, last] if [first, at, end, last].is_sorted() => {
                Ok(Self::Opened { range: Range { at, end }, extent: Range { at: first, end: last } })
            }
            &[2, is_ready] => Ok(Self::Ready(is_ready != 0)),
            // The kernel delivers as many of the descriptors as there is room for. The next request gets the others.
            [3, _, _, ..] if files.is_empty() => Err(failed("recvmsg", &io::Error::from_raw_os_error(libc::EMFILE))),
            [3, places @ ..] => {
                let handle = |(place, file): (&[u64], _)| ExportedHandle { file, offset: place[0], len: place[1] };
                Ok(Self::Handles(places.chunks_exact(2).zip(files).map(handle).collect()))
            }
            [INVALID_ARGUMENT, ..] => Err(Error::InvalidArgument(text())),
            [UNAVAILABLE, ..] => Err(Error::Unavailable(text())),
            _ => Err(unexpected()),
        }
    }
}

pub(super) fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.chunks_exact(size_of::<u64>()).map(bytemuck::pod_read_unaligned).collect()
}

pub(super) fn unexpected() -> Error {
    Error::InvalidArgument("the other process sent an unknown message: use one release of ebbpool in both".into())
}

pub(super) fn failed(call: &'static str, error: &io::Error) -> Error {
    Error::system(call, error.raw_os_error().unwrap_or(0))
}
