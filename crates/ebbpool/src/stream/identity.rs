//! Which stream a call names, and whether it is capturing a graph.

use super::Stream;
use crate::base::{Error, Result};
use crate::driver::{CaptureId, CountedDriver, RawStream, StreamId};

/// What tells one stream from every other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Identity {
    /// By its key.
    Registered(u64),
    Raw(StreamId),
}

/// A stream that is not capturing, as it is for the length of one call.
#[derive(Clone, Copy)]
pub(crate) struct Running<'a> {
    pub stream: &'a Stream,
    pub identity: Identity,
}

pub(crate) enum Activity<'a> {
    Running(Running<'a>),
    Capturing(CaptureId),
}

/// Fails if it is capturing. Only a raw stream needs a driver call.
#[inline(always)]
pub(crate) fn identify<'a>(driver: &CountedDriver, stream: &'a Stream) -> Result<Running<'a>> {
    stream.check_device(driver.device())?;
    let identity = match stream.registration() {
        Some(_) => stream.refuse_capture().map(|()| Identity::Registered(stream.key()))?,
        None => Identity::Raw(stream.caller().client.qualify(driver.fence_call().identify(stream.driver_stream())?)),
    };
    Ok(Running { stream, identity })
}

/// As `identify`, for a call that can serve a capture.
#[inline(always)]
pub(crate) fn inspect<'a>(driver: &CountedDriver, stream: &'a Stream) -> Result<Activity<'a>> {
    let is_raw = stream.registration().is_none();
    if !is_raw && driver.device().captures().is_announced() {
        let running = Activity::Running(Running { stream, identity: Identity::Registered(stream.key()) });
        return Ok(capture_of(driver, stream)?.map_or(running, Activity::Capturing));
    }
    match identify(driver, stream) {
        Err(error @ Error::Unavailable(_)) if is_raw => {
            capture_of(driver, stream)?.map(Activity::Capturing).ok_or(error)
        }
        running => running.map(Activity::Running),
    }
}

pub(crate) fn capture_of(driver: &CountedDriver, stream: &Stream) -> Result<Option<CaptureId>> {
    stream.check_device(driver.device())?;
    let raw = stream.driver_stream();
    if stream.is_stable() { announced_capture_of(driver, raw) } else { driver.fence_call().capture_of(raw) }
}

/// For a stable stream, which can be in no capture without an announcement.
pub(crate) fn announced_capture_of(driver: &CountedDriver, stream: RawStream) -> Result<Option<CaptureId>> {
    if driver.device().captures().is_announced() { driver.fence_call().capture_of(stream) } else { Ok(None) }
}
