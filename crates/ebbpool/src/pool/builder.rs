//! A pool's settings, checked before anything is taken from the device.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::block::Issuer;
use crate::capture::Listener;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::fit::GRAIN;
use crate::lock::enable_bias;
use crate::lock::sync::Mutex;
use crate::meter::Meter;
use crate::release::Release;
use crate::resource::Resource;
use crate::size::{Bytes, Size};

use super::central::Central;
use super::directory::Directory;
use super::limits::most_held;
use super::policy::Policy;
use super::request::Class;
use super::table::Arenas;
use super::tenancy::Owner;
use super::upstream::Upstream;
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
#[derive(Clone)]
#[must_use]
pub struct PoolBuilder {
    device: Device,
    limit: Option<Size>,
    slack: Option<f64>,
    initial_size: Size,
    release: Release,
    soft_limit: Option<Size>,
    headroom: Size,
    pressure: f64,
    shareable: bool,
    legacy_ipc: bool,
    upstream: Option<Arc<dyn Resource>>,
    fixed_chunk: Option<u64>,
}

impl PoolBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            limit: None,
            slack: None,
            initial_size: Size::Bytes(0),
            release: Release::default(),
            soft_limit: None,
            headroom: Size::Share(0.01),
            pressure: 0.75,
            shareable: true,
            legacy_ipc: false,
            upstream: None,
            fixed_chunk: None,
        }
    }

    /// The most that the pool may hold, which it rounds down to a page. The default is the whole device.
    /// At the limit, it moves free pages rather than fail.
    pub fn limit(self, limit: impl Into<Size>) -> Self {
        Self { limit: Some(limit.into()), ..self }
    }

    /// Makes the pool move free pages rather than hold more than this share above its peak live bytes:
    /// 0.03 is 3%. It still grows past that when moving is not enough.
    ///
    /// With no slack, it stays within a few percent for as long as that takes few moves. So a large slack saves those.
    pub fn slack(self, slack: f64) -> Self {
        Self { slack: Some(slack), ..self }
    }

    /// Memory to take at once, which it rounds up to a page, and releases only on request. The default is none.
    pub fn initial_size(self, size: impl Into<Size>) -> Self {
        Self { initial_size: size.into(), ..self }
    }

    /// When memory is returned without being asked for. [`Release::Never`] turns that off.
    pub fn release(self, release: Release) -> Self {
        Self { release, ..self }
    }

    /// While the pool holds more than this, it returns memory as soon as it is free. Frees are slower there.
    pub fn soft_limit(self, limit: impl Into<Size>) -> Self {
        Self { soft_limit: Some(limit.into()), ..self }
    }

    /// Memory to leave free on the device for others, such as NCCL and cuBLAS. The default is 1% of it. The pool moves
    /// pages rather than take it, and takes it rather than fail.
    pub fn headroom(self, headroom: impl Into<Size>) -> Self {
        Self { headroom: headroom.into(), ..self }
    }

    /// The share of the limit, or of the device, that must be live for [collectors](Pool::on_collect) to be asked
    /// early. The default is 0.75. At 1 they are asked only when a request is about to fail.
    pub fn pressure(self, pressure: f64) -> Self {
        Self { pressure, ..self }
    }

    /// Whether pages get the flags that NCCL and GPUDirect RDMA need, where the device has them. They do by default.
    pub fn shareable(self, shareable: bool) -> Self {
        Self { shareable, ..self }
    }

    /// Takes chunks from `cuMemAlloc`, as `cudaIpcGetMemHandle` refuses pages. Chunks cannot move, so more is held.
    pub fn legacy_ipc(self, legacy_ipc: bool) -> Self {
        Self { legacy_ipc, ..self }
    }

    /// Takes chunks from `upstream` in place of pages from the device, and returns each once it is whole again.
    ///
    /// ```
    /// use ebbpool::{Device, Pool, source::Pinned};
    ///
    /// let device = Device::auto(0)?;
    /// let pool = Pool::builder(&device).upstream(Pinned::new(&device)?).build()?;
    /// assert!(pool.stats().chunked);
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn upstream(self, upstream: impl Resource + 'static) -> Self {
        Self { upstream: Some(Arc::new(upstream)), ..self }
    }

    /// Makes every chunk this long, unless there is no room for that.
    pub(crate) fn fixed_chunk(self, len: u64) -> Self {
        Self { fixed_chunk: Some(len), ..self }
    }

    /// Makes the pool.
    pub fn build(self) -> Result<Pool> {
        let (process, policy) = (self.device.process(), self.policy()?);
        process.check()?;
        let upstream = policy.chunked.then(|| Upstream::new(&self.device, self.upstream)).transpose()?;
        enable_bias();
        let (meter, arenas, issuer) = (Arc::new(Meter::new(self.device)), Arenas::new(), Issuer::new()?);
        let central = Mutex::new(Central::new(meter.clone(), policy, self.shareable));
        let (transferred, alarm, hooks, side_stream, copy_stream) = Default::default();
        let shared = Arc::new(Shared {
            side_stream,
            copy_stream,
            process,
            hooks,
            issuer,
            arenas,
            meter,
            central,
            transferred,
            raw: Directory::new(),
            upstream,
            alarm,
        });
        let owner = Arc::new(Owner(shared.clone()));
        shared.meter.device.captures().listen(Arc::downgrade(&shared) as Weak<dyn Listener>);
        if policy.initial > 0 {
            take_initial(&shared, policy)?;
        }
        if policy.release != Release::Never {
            shared.start_releasing()?;
        }
        Ok(Pool { shared, _owner: owner })
    }

    fn policy(&self) -> Result<Policy> {
        let bytes = |size: Size| size.validate().map(|size| size.bytes_on(&self.device));
        let (limit, soft_limit) = (self.limit.map(bytes).transpose()?, self.soft_limit.map(bytes).transpose()?);
        let (initial, page) = (bytes(self.initial_size)?, self.device.page_size());
        if let Some(why) = self.conflict(limit, soft_limit, initial) {
            return Err(Error::InvalidArgument(why));
        }
        // An initial size that equals the limit is meant to fit under it.
        let initial = initial.checked_next_multiple_of(page).unwrap_or(u64::MAX);
        let initial = limit.map_or(initial, |limit| initial.min(limit / page * page));
        Ok(Policy {
            page,
            limit,
            most: most_held(limit, &self.device, self.upstream.is_some()),
            held_before: 0,
            slack: self.slack,
            initial,
            release: self.release,
            soft_limit: if self.release == Release::Immediate { 0 } else { soft_limit.unwrap_or(u64::MAX) },
            headroom: bytes(self.headroom)?,
            pressure: self.pressure,
            chunked: self.upstream.is_some() || self.legacy_ipc || !self.device.has_pages(),
            fixed_chunk: self.fixed_chunk,
        })
    }

    /// What is wrong with the settings, if anything.
    fn conflict(&self, limit: Option<u64>, soft_limit: Option<u64>, initial: u64) -> Option<String> {
        let page = self.device.page_size();
        Some(match (limit, soft_limit, self.slack, &self.upstream) {
            (Some(limit), ..) if limit < page => {
                format!("a limit of {} is less than one page: make it {} or more", Bytes(limit), Bytes(page))
            }
            (Some(limit), ..) if initial > limit => {
                format!("the initial size, {}, is above the limit, {}", Bytes(initial), Bytes(limit))
            }
            (_, Some(soft), ..) if initial > soft => {
                format!("the initial size, {}, is above the soft limit, {}", Bytes(initial), Bytes(soft))
            }
            (_, Some(_), ..) if self.release == Release::Never => {
                "a soft limit releases memory, and release is turned off: choose one of the two".into()
            }
            (_, _, Some(slack), _) if !(slack.is_finite() && slack >= 0.0) => {
                format!("slack must be a share of 0 or more, such as 0.03, not {slack}")
            }
            _ if !(0.0..=1.0).contains(&self.pressure) => {
                format!("pressure must be a share from 0 to 1, such as 0.75, not {}", self.pressure)
            }
            (.., Some(_)) if self.legacy_ipc => "legacy IPC chooses the upstream: set only one of the two".into(),
            (.., Some(upstream)) if *upstream.device() != self.device => {
                format!("the upstream is on another device ({}) than the pool", upstream.device().name())
            }
            _ => return None,
        })
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder").field("device", &self.device).field("policy", &self.policy()).finish()
    }
}

fn take_initial(shared: &Shared, policy: Policy) -> Result<()> {
    let mut turn = shared.turn();
    let taken = match &shared.upstream {
        _ if policy.initial > policy.most => false,
        Some(_) => turn.fetch_idle([policy.initial; 2], GRAIN, Class::Large)?.is_some(),
        None => {
            let range = turn.pages.find_room(Class::Large.zone(), policy.initial, policy.page)?;
            turn.grow(Class::Large, range, policy.handle_len(Class::Large, policy.initial))?.is_some()
        }
    };
    if taken { Ok(()) } else { Err(turn.out_of_memory(&shared.arenas, policy.initial)) }
}
