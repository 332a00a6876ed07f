//! Streams of every kind that a pool tells apart.

use std::ops::Deref;

use ebbpool::{Device, Fencing, Stream};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Owned,
    EveryFree,
    Attached,
    Raw,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Owned, Self::EveryFree, Self::Attached, Self::Raw];

    pub fn pairs() -> impl Iterator<Item = (Self, Self)> {
        Self::ALL.into_iter().flat_map(|first| Self::ALL.map(|second| (first, second)))
    }
}

/// A stream of any kind. Dropping it destroys the driver's stream, with whatever is still queued.
pub struct AnyStream {
    stream: Stream,
    /// What an attached or raw stream borrows. No pool ever sees it, and it is dropped last.
    _owner: Option<Stream>,
}

impl AnyStream {
    pub fn new(device: &Device, kind: Kind) -> Self {
        let fencing = if kind == Kind::EveryFree { Fencing::EveryFree } else { Fencing::Lazy };
        let owner = Stream::with_fencing(device, fencing).unwrap();
        let stream = match kind {
            Kind::Owned | Kind::EveryFree => return Self { stream: owner, _owner: None },
            // SAFETY: the owner outlives the stream, which no case clones, and captures only when that is announced.
            Kind::Attached => unsafe { Stream::attach(device, owner.as_raw(), fencing) }.unwrap(),
            // SAFETY: as above.
            Kind::Raw => unsafe { Stream::raw(device, owner.as_raw()) },
        };
        Self { stream, _owner: Some(owner) }
    }
}

impl Deref for AnyStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}
