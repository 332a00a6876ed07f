//! Picks one device's part of an input. An input that names no device is of device 0.

use std::collections::BTreeSet;

use crate::Error;
use crate::limits::DEVICES;

pub(crate) struct Devices {
    asked: Option<u32>,
    found: BTreeSet<u32>,
    latest: Option<u32>,
}

impl Devices {
    pub fn new(asked: Option<u32>) -> Self {
        Self { asked, found: BTreeSet::new(), latest: None }
    }

    /// Notes that the input has something of `device`, and says whether to read it.
    #[inline]
    pub fn wants(&mut self, device: u64) -> Result<bool, String> {
        let device = u32::try_from(device).map_err(|_| format!("Device {device} is too large"))?;
        if self.latest.replace(device) != Some(device) && self.found.insert(device) && self.found.len() > DEVICES {
            return Err(format!("more than the limit of {DEVICES} devices"));
        }
        // With a second device and none chosen, the rest is read only to list the devices.
        Ok(self.asked.map_or(self.found.len() == 1, |asked| asked == device))
    }

    pub fn finish(self) -> Result<(), Error> {
        let found: Vec<_> = self.found.into_iter().collect();
        match self.asked {
            None if found.len() > 1 => Err(Error::SeveralDevices { found }),
            Some(asked) if !found.is_empty() && !found.contains(&asked) => Err(Error::NoSuchDevice { asked, found }),
            _ => Ok(()),
        }
    }
}
