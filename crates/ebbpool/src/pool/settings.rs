//! A pool's settings as the user gives them, checked before anything is taken from the device.

use std::sync::Arc;

use crate::base::{Bytes, Error, Result};
use crate::driver::Device;
use crate::policy::{Config, MAX_SIZE, Release};
use crate::resource::Resource;
use crate::size::Size;
use crate::tuning::{DEFAULT_HEADROOM, DEFAULT_PRESSURE};

#[derive(Clone)]
pub(super) struct Settings {
    pub device: Device,
    pub limit: Option<Size>,
    pub slack: Option<f64>,
    pub initial_size: Size,
    pub release: Release,
    pub soft_limit: Option<Size>,
    pub headroom: Size,
    pub pressure: f64,
    pub shareable: bool,
    pub control: bool,
    pub legacy_ipc: bool,
    pub upstream: Option<Arc<dyn Resource>>,
    pub fixed_chunk: Option<u64>,
    pub spill: Size,
    pub keep_host_memory: bool,
}

pub(super) fn defaults(device: &Device) -> Settings {
    Settings {
        device: device.clone(),
        limit: None,
        slack: None,
        initial_size: Size::Bytes(0),
        release: Release::default(),
        soft_limit: None,
        headroom: Size::Share(DEFAULT_HEADROOM),
        pressure: DEFAULT_PRESSURE,
        shareable: true,
        control: true,
        legacy_ipc: false,
        upstream: None,
        fixed_chunk: None,
        spill: Size::Bytes(0),
        keep_host_memory: false,
    }
}

/// The pool's configuration, and its initial size in whole pages.
pub(super) fn resolve(settings: &Settings) -> Result<(Config, u64)> {
    let Settings { ref device, slack, release, pressure, fixed_chunk, .. } = *settings;
    let bytes = |size: Size| size.validate().map(|size| size.bytes_on(device));
    let (limit, soft_limit) = (settings.limit.map(bytes).transpose()?, settings.soft_limit.map(bytes).transpose()?);
    let (initial, page) = (bytes(settings.initial_size)?, device.page_size());
    if let Some(why) = conflict(settings, limit, soft_limit, initial) {
        return Err(Error::InvalidArgument(why));
    }
    let soft_limit = if release == Release::Immediate { 0 } else { soft_limit.unwrap_or(u64::MAX) };
    // A given upstream may have more memory than the device.
    let supply = if settings.upstream.is_some() { MAX_SIZE } else { device.capacity() };
    let (headroom, spill) = (bytes(settings.headroom)?, bytes(settings.spill)?);
    if spill > 0 && (settings.upstream.is_some() || settings.legacy_ipc || !device.has_pages()) {
        return Err(Error::InvalidArgument("only a pool of pages can spill, and this one would have chunks: leave out spill, or the upstream and legacy_ipc".into()));
    }
    let config = Config {
        page,
        supply,
        slack,
        release,
        soft_limit,
        headroom,
        pressure,
        fixed_chunk,
        spill,
        ..Config::default()
    };
    // An initial size that equals the limit is meant to fit under it.
    let initial = initial.checked_next_multiple_of(page).unwrap_or(u64::MAX);
    Ok((config.with_limit(limit, 0), limit.map_or(initial, |limit| initial.min(config.whole_pages(limit)))))
}

/// What is wrong with the settings, if anything.
fn conflict(settings: &Settings, limit: Option<u64>, soft_limit: Option<u64>, initial: u64) -> Option<String> {
    let page = settings.device.page_size();
    Some(match (limit, soft_limit, settings.slack, &settings.upstream) {
        (Some(limit), ..) if limit < page => {
            format!("a limit of {} is less than one page: make it {} or more", Bytes(limit), Bytes(page))
        }
        (Some(limit), ..) if initial > limit => {
            format!("the initial size, {}, is above the limit, {}", Bytes(initial), Bytes(limit))
        }
        (_, Some(soft), ..) if initial > soft => {
            format!("the initial size, {}, is above the soft limit, {}", Bytes(initial), Bytes(soft))
        }
        (_, Some(_), ..) if settings.release == Release::Never => {
            "a soft limit releases memory, and release is turned off: choose one of the two".into()
        }
        (_, _, Some(slack), _) if !(slack.is_finite() && slack >= 0.0) => {
            format!("slack must be a share of 0 or more, such as 0.03, not {slack}")
        }
        _ if !(0.0..=1.0).contains(&settings.pressure) => {
            format!("pressure must be a share from 0 to 1, such as 0.75, not {}", settings.pressure)
        }
        (.., Some(_)) if settings.legacy_ipc => "legacy IPC chooses the upstream: set only one of the two".into(),
        (.., Some(upstream)) if *upstream.device() != settings.device => {
            format!("the upstream is on another device ({}) than the pool", upstream.device().name())
        }
        _ => return None,
    })
}
