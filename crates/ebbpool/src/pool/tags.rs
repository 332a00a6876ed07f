//! The names of a pool's tags, and which thread allocates under which.

use crate::base::{Error, Result, thread_number};
use crate::policy::offload::Tag;

#[derive(Default)]
pub(super) struct Tags {
    names: Vec<String>,
    /// The number, the thread and the tag of each open scope, oldest first.
    scopes: Vec<(u64, u64, Tag)>,
    opened: u64,
}

impl Tags {
    /// Opens a scope on this thread, and returns its number.
    pub fn open(&mut self, name: &str) -> Result<u64> {
        if name.is_empty() {
            return Err(Error::InvalidArgument("a tag needs a name, such as \"weights\"".into()));
        }
        let tag = self.position(name).unwrap_or_else(|| {
            self.names.push(name.into());
            Tag(self.names.len() - 1)
        });
        self.opened += 1;
        self.scopes.push((self.opened, thread_number(), tag));
        Ok(self.opened)
    }

    pub fn close(&mut self, scope: u64) {
        self.scopes.retain(|&(other, ..)| other != scope);
    }

    pub fn any_is_open(&self) -> bool {
        !self.scopes.is_empty()
    }

    /// That of this thread's innermost scope.
    pub fn current(&self) -> Option<Tag> {
        self.scopes.iter().rfind(|&&(_, thread, _)| thread == thread_number()).map(|&(.., tag)| tag)
    }

    /// A name that was never used is probably misspelled, and must not pass for a tag with no memory.
    pub fn find(&self, names: &[String]) -> Result<Vec<Tag>> {
        let unknown =
            |name| Error::InvalidArgument(format!("the pool has no tag {name:?}: its tags are {:?}", self.names));
        names.iter().map(|name| self.position(name).ok_or_else(|| unknown(name))).collect()
    }

    fn position(&self, name: &str) -> Option<Tag> {
        self.names.iter().position(|other| other == name).map(Tag)
    }
}
