//! A pool's settings, checked before anything is taken from the device.

use std::sync::{Arc, Mutex};

use crate::block::Issuer;
use crate::device::{Device, Meter};
use crate::error::{Error, Result};
use crate::lock::{enable_bias, locked};
use crate::size::{Bytes, Size};

use super::central::Central;
use super::policy::Policy;
use super::request::Class;
use super::table::Arenas;
use super::tenancy::Owner;
use super::{Pool, Shared};

/// The settings of a new [`Pool`]. All are optional.
///
/// ```
/// use ebbpool::{Device, Pool, Size};
///
/// let pool = Pool::builder(&Device::auto(0)?).limit("1GiB".parse::<Size>()?).initial_size(64 << 20).build()?;
/// assert_eq!(pool.stats().held_bytes, 64 << 20);
/// # Ok::<(), ebbpool::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct PoolBuilder {
    device: Device,
    limit: Option<Size>,
    slack: Option<f64>,
    initial_size: Size,
}

impl PoolBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self { device: device.clone(), limit: None, slack: None, initial_size: Size::Bytes(0) }
    }

    /// The most that the pool may hold, which it rounds down to a page. The default is the whole device.
    /// At the limit, it moves free pages rather than fail.
    pub fn limit(self, limit: impl Into<Size>) -> Self {
        Self { limit: Some(limit.into()), ..self }
    }

    /// Makes the pool move free pages rather than hold more than this share above its peak live bytes:
    /// 0.03 is 3%. It still grows past that when moving is not enough.
    pub fn slack(self, slack: f64) -> Self {
        Self { slack: Some(slack), ..self }
    }

    /// Memory to take at once, which it rounds up to a page. The default is none.
    pub fn initial_size(self, size: impl Into<Size>) -> Self {
        Self { initial_size: size.into(), ..self }
    }

    /// Makes the pool.
    pub fn build(self) -> Result<Pool> {
        let policy = self.policy()?;
        enable_bias();
        let (meter, arenas) = (Arc::new(Meter::new(self.device)), Arenas::new());
        let central = Mutex::new(Central::new(meter.clone(), policy));
        let shared = Arc::new(Shared { issuer: Issuer::new()?, arenas, meter, central, raw: Default::default() });
        let owner = Arc::new(Owner(shared.clone()));
        if policy.initial > 0 {
            take_initial(&shared, policy)?;
        }
        Ok(Pool { shared, _owner: owner })
    }

    fn policy(&self) -> Result<Policy> {
        let refuse = |why: String| Err(Error::InvalidArgument(why));
        let bytes = |size: Size| size.validate().map(|size| size.bytes_on(&self.device));
        let (limit, initial) = (self.limit.map(bytes).transpose()?, bytes(self.initial_size)?);
        let page = self.device.page_size();
        match (limit, self.slack) {
            (Some(limit), _) if limit < page => {
                refuse(format!("a limit of {} is less than one page: make it {} or more", Bytes(limit), Bytes(page)))
            }
            (Some(limit), _) if initial > limit => {
                refuse(format!("the initial size, {}, is above the limit, {}", Bytes(initial), Bytes(limit)))
            }
            (_, Some(slack)) if !(slack.is_finite() && slack >= 0.0) => {
                refuse(format!("slack must be a share of 0 or more, such as 0.03, not {slack}"))
            }
            _ => {
                let most = limit.unwrap_or(u64::MAX).min(self.device.capacity()) / page * page;
                // An initial size that equals the limit is meant to fit under it.
                let initial = initial.checked_next_multiple_of(page).unwrap_or(u64::MAX);
                let initial = limit.map_or(initial, |limit| initial.min(limit / page * page));
                Ok(Policy { page, limit, most, slack: self.slack, initial })
            }
        }
    }
}

fn take_initial(shared: &Shared, policy: Policy) -> Result<()> {
    let mut central = locked(&shared.central);
    if policy.initial <= policy.most {
        let range = central.pages.find_room(Class::Large.zone(), policy.initial, policy.page)?;
        match central.grow(Class::Large, range, policy.initial) {
            Err(error) if error.is_device_full() => {}
            grown => return grown,
        }
    }
    Err(central.out_of_memory(&shared.arenas, policy.initial))
}
