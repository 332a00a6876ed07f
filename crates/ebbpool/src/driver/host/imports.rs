//! Handles in the memory files of other processes. Each file is open once, however many of its handles are imported.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};

use crate::base::Result;
use crate::base::descriptor::Descriptor;
use crate::driver::{ExportedHandle, system};

/// Set in the id of an imported handle. That of our own is its offset, which never comes near.
const IMPORTED: u64 = 1 << 63;

#[derive(Default)]
pub(super) struct Imports {
    /// By device and inode.
    files: HashMap<(u64, u64), Weak<Descriptor>>,
    /// By id, the file and the offset.
    handles: HashMap<u64, (Arc<Descriptor>, u64)>,
    added: u64,
}

impl Imports {
    /// Returns the handle's id.
    pub fn add(&mut self, ExportedHandle { file, offset, .. }: ExportedHandle) -> Result<u64> {
        // SAFETY: zeros are a valid `stat`, and the pointer is to that local.
        let status = unsafe {
            let mut status: libc::stat = std::mem::zeroed();
            system::check("fstat", libc::fstat(file.raw(), &mut status)).map(|_| status)
        }?;
        self.files.retain(|_, file| file.strong_count() > 0);
        let known = self.files.entry((status.st_dev, status.st_ino)).or_default();
        let file = known.upgrade().unwrap_or_else(|| Arc::new(file));
        *known = Arc::downgrade(&file);
        self.added += 1;
        self.handles.insert(IMPORTED | self.added, (file, offset));
        Ok(IMPORTED | self.added)
    }

    /// The file and the offset, if the handle is imported.
    pub fn place_of(&self, id: u64) -> Option<(RawFd, u64)> {
        self.handles.get(&id).map(|(file, offset)| (file.raw(), *offset))
    }

    /// Says whether the handle was imported. Its bytes are the exporter's to give back.
    pub fn remove(&mut self, id: u64) -> bool {
        self.handles.remove(&id).is_some()
    }
}
