//! The streams that have used one allocation: what a new use must wait for, and what the free must.
//!
//! A raw stream may be gone by the time that it matters, so it is never touched again. A wait for the whole device stands
//! in for it.

use std::iter::once;

use crate::base::{Error, Result};
use crate::driver::StreamId;
use crate::resource::{After, Block, FreeError, Resource};
use crate::stream::Stream;

/// More streams than this are not told apart, so that a long-lived buffer does not keep every short-lived stream.
const MOST_USERS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It wrote last. Allocating counts, as the previous owner's work may still be queued there.
    Writer,
    /// It has waited for the writer, and read.
    Reader,
    /// The writer has waited for it.
    Past,
    /// The writer has waited for it, but it may have read since.
    Late,
}

struct User {
    stream: Stream,
    /// Which stream the value named, if it may name another later.
    raw_id: Option<StreamId>,
    role: Role,
    /// Foreign code may use the memory on it at any time.
    exported: bool,
}

impl User {
    #[inline]
    fn new(stream: &Stream, role: Role) -> Result<Self> {
        let raw_id = (!stream.is_stable()).then(|| stream.device().driver().identify(stream.driver_stream()));
        Ok(Self { stream: stream.clone(), raw_id: raw_id.transpose()?, role, exported: false })
    }
}

pub(super) struct Uses {
    /// The stream that allocated it.
    home: User,
    others: Vec<User>,
    /// It may be in use on streams that are not listed.
    anyone: bool,
    exported: bool,
}

impl Uses {
    pub fn is_exported(&self) -> bool {
        self.exported
    }

    #[inline]
    pub fn new(home: &Stream) -> Result<Self> {
        Ok(Self { home: User::new(home, Role::Writer)?, others: Vec::new(), anyone: false, exported: false })
    }

    /// The stream that allocated it, if a free need wait for no other.
    #[inline]
    pub fn only_user(&self) -> Option<&Stream> {
        (!self.anyone && self.others.is_empty()).then_some(&self.home.stream)
    }

    #[inline]
    pub fn into_home(self) -> Stream {
        self.home.stream
    }

    /// Orders the next work on `stream` after every use that it conflicts with. Returns its place in the list.
    pub fn enter(&mut self, stream: &Stream, access: Access) -> Result<usize> {
        stream.refuse_capture()?;
        let me = self.find_or_add(stream)?;
        let has_seen_the_writer =
            self.users().nth(me).is_some_and(|user| matches!(user.role, Role::Writer | Role::Reader));
        let conflicts = |user: &User| match (user.role, access) {
            _ if user.exported => true,
            (Role::Writer, Access::Read) => !has_seen_the_writer,
            (Role::Writer | Role::Reader | Role::Late, Access::Write) => true,
            _ => false,
        };
        let earlier = || self.users().enumerate().filter(|&(i, user)| i != me && conflicts(user));
        if self.anyone || earlier().any(|(_, user)| user.raw_id.is_some()) {
            stream.wait_for_device()?;
        } else {
            earlier().try_for_each(|(_, user)| stream.wait_outside_captures(&user.stream))?;
        }
        for (i, user) in once(&mut self.home).chain(&mut self.others).enumerate() {
            user.role = match (access, i == me, user.role) {
                (Access::Write, true, _) => Role::Writer,
                (Access::Write, false, _) => Role::Past,
                (Access::Read, true, Role::Past | Role::Late) => Role::Reader,
                (Access::Read, _, role) => role,
            };
        }
        Ok(me)
    }

    /// Notes that foreign code may use the memory from now on: on `stream`, which is made ready for it, or on any.
    pub fn export(&mut self, stream: Option<&Stream>) -> Result<()> {
        let me = stream.map(|stream| self.enter(stream, Access::Write)).transpose()?;
        match me.and_then(|me| once(&mut self.home).chain(&mut self.others).nth(me)) {
            Some(user) => user.exported = true,
            None => self.anyone = true,
        }
        self.exported = true;
        Ok(())
    }

    /// Notes that the last other reference is gone. While there were several, one thread may have been let in to read,
    /// and have queued its work only after another was let in to write.
    pub fn unshare(&mut self) {
        for user in once(&mut self.home).chain(&mut self.others).filter(|user| user.role == Role::Past) {
            user.role = Role::Late;
        }
    }

    /// If one of the streams cannot be fenced, the whole device stands in, as the block would be lost.
    pub fn free(&self, resource: &impl Resource, block: Block) -> Result<(), FreeError> {
        self.free_after_users(resource, block).or_else(|failed| match failed.error() {
            Error::Driver(_) | Error::Unavailable(_) | Error::InvalidArgument(_) => {
                resource.free_after(failed.into_block(), &Stream::legacy(resource.device()), After::Device)
            }
            _ => Err(failed),
        })
    }

    /// Even past users are waited for. Whoever was given an address may have queued more work since.
    fn free_after_users(&self, resource: &impl Resource, block: Block) -> Result<(), FreeError> {
        if self.anyone || self.users().any(|user| user.raw_id.is_some()) {
            let stable = self.users().find(|user| user.raw_id.is_none()).map(|user| user.stream.clone());
            resource.free_after(block, &stable.unwrap_or_else(|| Stream::legacy(resource.device())), After::Device)
        } else if self.others.is_empty() {
            resource.free(block, &self.home.stream)
        } else {
            let others: Vec<_> = self.others.iter().map(|user| user.stream.clone()).collect();
            resource.free_after(block, &self.home.stream, After::Streams(&others))
        }
    }

    fn users(&self) -> impl Iterator<Item = &User> {
        once(&self.home).chain(&self.others)
    }

    fn find_or_add(&mut self, stream: &Stream) -> Result<usize> {
        // A value that a stable stream has cannot name another.
        let stable = self.users().position(|user| user.raw_id.is_none() && user.stream.has_value_of(stream));
        if let Some(index) = stable {
            return Ok(index);
        }
        let new = User::new(stream, Role::Past)?;
        if let Some(index) = self.users().position(|user| new.raw_id.is_some() && user.raw_id == new.raw_id) {
            return Ok(index);
        }
        if self.others.len() == MOST_USERS {
            (self.others, self.anyone) = (Vec::new(), true);
        }
        self.others.push(new);
        Ok(self.others.len())
    }
}
