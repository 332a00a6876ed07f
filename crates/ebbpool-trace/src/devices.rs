//! Keeps each device's part of an input apart, and picks one. An input that names no device is of device 0.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::limits::DEVICES;
use crate::{Error, Figures, Trace};

/// Which device of an input to read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// An input of several devices is refused.
    #[default]
    Only,
    /// The one with this number.
    Number(u32),
    /// The one with the most live at its peak, among those with a failure if any has one.
    FailedOrFullest,
}

/// `T` is what a reader keeps of one device.
pub(crate) struct Devices<T> {
    choice: DeviceChoice,
    /// Each device's index in `parts`, if it is read.
    found: BTreeMap<u32, Option<usize>>,
    parts: Vec<(u32, T)>,
    latest: Option<(u32, Option<usize>)>,
}

/// The device that was picked, and the statistics of the others that were read.
pub(crate) struct Picked(u32, Vec<(u32, Figures)>);

impl Picked {
    pub fn note_in(self, trace: Trace) -> Trace {
        Trace { device: self.0, other_devices: self.1, ..trace }
    }
}

impl<T: Default> Devices<T> {
    pub fn new(choice: DeviceChoice) -> Self {
        Self { choice, found: BTreeMap::new(), parts: Vec::new(), latest: None }
    }

    /// Notes that the input has something of `device`, and gives its part if it is to be read.
    #[inline]
    pub fn part(&mut self, device: u64) -> Result<Option<&mut T>, String> {
        let index = match self.latest {
            Some((latest, index)) if u64::from(latest) == device => index,
            _ => self.switch(device)?,
        };
        Ok(index.map(|index| &mut self.parts[index].1))
    }

    /// The part of `device`, if it has come up and is read.
    pub fn known(&self, device: u64) -> Option<&T> {
        Some(&self.parts[(*self.found.get(&device.try_into().ok()?)?)?].1)
    }

    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.parts.iter_mut().map(|(_, part)| part)
    }

    fn switch(&mut self, device: u64) -> Result<Option<usize>, String> {
        let device = u32::try_from(device).map_err(|_| format!("Device {device} is too large"))?;
        let is_read = match self.choice {
            // After a second device, the rest is read only to list the devices.
            DeviceChoice::Only => self.found.is_empty(),
            DeviceChoice::Number(asked) => asked == device,
            DeviceChoice::FailedOrFullest => true,
        };
        let index = *self.found.entry(device).or_insert_with(|| {
            self.parts.extend(is_read.then(|| (device, T::default())));
            is_read.then(|| self.parts.len() - 1)
        });
        if self.found.len() > DEVICES {
            return Err(format!("more than the limit of {DEVICES} devices"));
        }
        self.latest = Some((device, index));
        Ok(index)
    }

    /// `figures` is asked only if there is a choice to make.
    pub fn pick(mut self, figures: impl Fn(&T) -> Result<Figures, Error>) -> Result<(T, Picked), Error> {
        let found: Vec<_> = self.found.into_keys().collect();
        match self.choice {
            DeviceChoice::Only if found.len() > 1 => return Err(Error::SeveralDevices { found }),
            DeviceChoice::Number(asked) if !found.is_empty() && !found.contains(&asked) => {
                return Err(Error::NoSuchDevice { asked, found });
            }
            _ => {}
        }
        if self.parts.len() <= 1 {
            let (device, part) = self.parts.pop().unwrap_or_default();
            return Ok((part, Picked(device, Vec::new())));
        }
        self.parts.sort_by_key(|&(device, _)| device);
        let all = self.parts.iter().map(|(device, part)| Ok((*device, figures(part)?)));
        let mut all = all.collect::<Result<Vec<_>, Error>>()?;
        let rank = |figures: &Figures| Reverse((figures.recorded_failures > 0, figures.peak_live_bytes));
        let best = (0..all.len()).min_by_key(|&index| rank(&all[index].1)).unwrap_or(0);
        let (device, _) = all.remove(best);
        Ok((self.parts.swap_remove(best).1, Picked(device, all)))
    }
}
