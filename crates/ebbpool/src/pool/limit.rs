//! Changing the limit of a pool that is in use.

use super::background;
use super::state::{State, StateGuard};
use crate::base::Result;
use crate::policy::Config;
use crate::size::Size;

/// If more is held than the new limit allows, it gives the bytes to trim down to.
pub(super) fn set(guard: &mut StateGuard<'_>, limit: Option<Size>) -> Result<Option<u64>> {
    let limit = limit.map(Size::validate).transpose()?.map(|limit| limit.bytes_on(guard.pool().device()));
    let State { config, backing, gc, streams, .. } = guard.parts();
    *config = config.with_limit(limit, backing.held() + backing.growing());
    let Config { hard_limit, held_at_limit_change, .. } = *config;
    backing.lower_floor(hard_limit);
    gc.recheck(streams);
    background::after_change(guard);
    Ok((held_at_limit_change > hard_limit).then_some(hard_limit))
}
