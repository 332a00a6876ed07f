//! Which live memory a suspend or a resume is about.

use super::tags::Tags;
use crate::arena::{Contents, Label};
use crate::base::Result;
use crate::policy::offload::{Residence, Tag};

/// Some of a pool's live memory, by its [tags](crate::Pool::tag), and the part of that which need not be kept.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Selection {
    /// `None` for all memory.
    tags: Option<Vec<String>>,
    discard: Vec<String>,
}

impl Selection {
    /// All of it, with a tag or without.
    pub fn all() -> Self {
        Self::default()
    }

    /// What has one of these tags.
    pub fn tags(tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { tags: Some(tags.into_iter().map(Into::into).collect()), discard: Vec::new() }
    }

    /// Adds these tags, whose contents a suspend does not keep. They come back as zeros.
    pub fn discard(mut self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.discard.extend(tags.into_iter().map(Into::into));
        self
    }

    pub(super) fn resolve(&self, known: &Tags) -> Result<Selected> {
        Ok(Selected {
            tags: self.tags.as_deref().map(|tags| known.find(tags)).transpose()?,
            discard: known.find(&self.discard)?,
        })
    }
}

/// A selection, in one pool's numbers.
pub(super) struct Selected {
    tags: Option<Vec<Tag>>,
    discard: Vec<Tag>,
}

impl Selected {
    pub fn is_everything(&self) -> bool {
        self.tags.is_none()
    }

    pub fn has(&self, tag: Option<Tag>) -> bool {
        self.tags.as_ref().is_none_or(|tags| tag.is_some_and(|tag| tags.contains(&tag) || self.discard.contains(&tag)))
    }

    /// Where a suspend would put a block.
    pub fn destination(&self, label: Option<Label>) -> Residence {
        match label {
            Some(Label { contents: Contents::Discarded, .. }) => Residence::Discarded,
            Some(Label { tag, contents: Contents::Discardable }) if self.discard.contains(&tag) => Residence::Discarded,
            _ if self.has(label.map(|label| label.tag)) => Residence::Suspended,
            _ => Residence::Device,
        }
    }
}
