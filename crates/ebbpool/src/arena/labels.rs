//! What a heap knows of a block that was allocated under a tag.

use crate::policy::offload::Tag;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Label {
    pub tag: Tag,
    pub contents: Contents,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Discardable,
    /// A graph pool cuts the block up, and may hand its parts out under any tag.
    AlwaysKept,
    /// The next resume of its tag fills it with zeros.
    Discarded,
}
