//! Who a block or a fence belongs to: a stream, and the client that uses it.

use crate::driver::StreamId;

/// One of a pool's [clients](crate::internal::Client), or all its other callers together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ClientId(u8);

impl ClientId {
    /// The callers of the pool's own interface.
    pub const NONE: Self = Self(0);

    /// The client that follows `count` others, unless that is too many.
    pub fn after(count: usize) -> Option<Self> {
        u8::try_from(count + 1).ok().map(Self)
    }

    /// Its place among the pool's clients.
    pub fn index(self) -> Option<usize> {
        usize::from(self.0).checked_sub(1)
    }

    /// A name for `stream` that differs for each client. Ids that are close stay so.
    pub fn qualify(self, stream: StreamId) -> StreamId {
        StreamId(stream.0.wrapping_mul(257).wrapping_add(self.0.into()))
    }
}

/// One stream as one pool knows it: its client, its slot, and a serial number that tells the slot's streams apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OwnerId(u64);

impl OwnerId {
    const SLOT_BITS: u32 = 20;
    const CLIENT_SHIFT: u32 = 56;
    /// Set in those that have no arena.
    const NO_ARENA: u64 = 1 << (Self::CLIENT_SHIFT - 1);
    pub const SLOTS: usize = 1 << Self::SLOT_BITS;
    /// No stream. Serial numbers start at 1.
    pub const NONE: Self = Self(0);
    /// All streams at once.
    pub const DEVICE: Self = Self(2 * Self::NO_ARENA - 1);
    /// No stream: the block is in a graph pool.
    pub const GRAPH: Self = Self(Self::DEVICE.0 - 1);

    pub fn new(slot: usize, serial: u64) -> Self {
        Self((serial << Self::SLOT_BITS | slot as u64) % Self::NO_ARENA)
    }

    /// A stream that has only used memory that another allocated.
    pub fn user(stream: StreamId) -> Self {
        Self(Self::NO_ARENA | (stream.0 % (Self::NO_ARENA / 2)))
    }

    /// The same, as `client` has it.
    pub fn of(self, client: ClientId) -> Self {
        Self(self.0 | u64::from(client.0) << Self::CLIENT_SHIFT)
    }

    pub fn slot(self) -> usize {
        self.0 as usize % Self::SLOTS
    }

    pub fn client(self) -> ClientId {
        ClientId((self.0 >> Self::CLIENT_SHIFT) as u8)
    }

    /// Whether it is a client's arena, whose fences are global ones.
    pub fn is_client_arena(self) -> bool {
        self.client() != ClientId::NONE && self.0 & Self::NO_ARENA == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_with_no_arena_has_its_client_and_is_no_other_owner_whatever_its_id() {
        let client = ClientId::after(0).unwrap();
        for id in [0, OwnerId::NO_ARENA - 2, OwnerId::NO_ARENA - 1, u64::MAX] {
            let user = OwnerId::user(StreamId(id));
            assert!(![OwnerId::NONE, OwnerId::DEVICE, OwnerId::GRAPH].contains(&user), "{id}");
            assert_eq!((user.client(), user.of(client).client()), (ClientId::NONE, client));
            assert!(!user.of(client).is_client_arena());
        }
    }
}
