//! The device that a command runs on.

use std::fmt;

use ebbpool::sim::Sim;
use ebbpool::{Backend, Device, Stream};
use ebbpool_kernels::Kernels;
use serde::Serialize;

use crate::args::{BackendChoice, TargetArgs};
use crate::failure::{Failure, Result};
use crate::output::remark;

const SIM_BYTES: u64 = 80 << 30;

pub struct Target {
    pub device: Device,
    ordinal: u32,
    sim: Option<Sim>,
}

impl Target {
    pub fn open(args: &TargetArgs) -> Result<Self> {
        let mut sim = None;
        let device = match args.backend {
            BackendChoice::Auto => Device::auto(args.device)?,
            BackendChoice::Cuda => Device::cuda(args.device)?,
            BackendChoice::Host => Device::host()?,
            BackendChoice::Sim => sim.insert(Sim::new(SIM_BYTES)).device(),
        };
        if args.backend == BackendChoice::Auto && device.backend() == Backend::Host {
            remark("note", "there is no GPU, so this runs on the host backend");
        }
        Ok(Self { device, ordinal: args.device, sim })
    }

    pub fn streams(&self, count: usize) -> Result<Vec<Stream>> {
        (0..count).map(|_| Ok(Stream::new(&self.device)?)).collect()
    }

    /// `None` on a backend that runs no kernels.
    pub fn kernels(&self) -> Result<Option<Kernels>> {
        Ok(self.is_gpu().then(|| Kernels::load(self.ordinal)).transpose()?)
    }

    /// What the GPU's driver says is free, which owes nothing to the pool's own accounts.
    pub fn driver_free_bytes(&self) -> Result<Option<u64>> {
        Ok(self.is_gpu().then(|| self.device.memory()).transpose()?.map(|memory| memory.free_bytes))
    }

    /// Fails if the simulator has seen memory misused.
    pub fn check_violations(&self) -> Result<()> {
        let violations = self.sim.as_ref().map(Sim::violations).unwrap_or_default();
        match violations.first() {
            Some(first) => Err(Failure::Verify(format!("{first} (1 of {} seen by the simulator)", violations.len()))),
            None => Ok(()),
        }
    }

    pub fn label(&self) -> Label {
        let caveat = match self.device.backend() {
            Backend::Cuda => None,
            Backend::Sim => Some("a simulated device"),
            _ => Some("operating-system pages"),
        };
        Label { backend: self.device.backend().to_string(), device_name: self.device.name().into(), caveat }
    }

    fn is_gpu(&self) -> bool {
        self.device.backend() == Backend::Cuda
    }
}

/// Says, at the top of every result, where its statistics come from.
#[derive(Serialize)]
pub struct Label {
    backend: String,
    device_name: String,
    #[serde(skip)]
    caveat: Option<&'static str>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.caveat {
            Some(what) => write!(f, "{} ({what}: these are not GPU figures)", self.backend),
            None => write!(f, "{} ({})", self.backend, self.device_name),
        }
    }
}
