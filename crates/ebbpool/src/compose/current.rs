//! Each device's current resource, for libraries that are not handed one.

use std::sync::Arc;

use crate::base::{PerProcess, Result};
use crate::driver::Device;
use crate::pool::Pool;
use crate::resource::Resource;

static CURRENT: PerProcess<Vec<(Device, Arc<dyn Resource>)>> = PerProcess::new();

/// The resource that the whole process shares on `device`. Until one is set, that is a [`Pool`] with the default
/// settings, made on first use. It is Rust's own, and not the default pool of C, Python and Julia.
///
/// Keep it for as long as you have blocks from it, and free them to it: another may be current by then.
pub fn current_resource(device: &Device) -> Result<Arc<dyn Resource>> {
    let mut current = CURRENT.lock();
    if let Some((_, resource)) = current.iter().find(|(other, _)| other == device) {
        return Ok(resource.clone());
    }
    let pool: Arc<dyn Resource> = Arc::new(Pool::new(device)?);
    current.push((device.clone(), pool.clone()));
    Ok(pool)
}

/// Makes `resource` current on its device, and returns the one that was.
pub fn set_current_resource(resource: Arc<dyn Resource>) -> Option<Arc<dyn Resource>> {
    let device = resource.device().clone();
    replace(&device, Some(resource))
}

/// Leaves `device` with no current resource, as at the start, and returns the one that was.
pub fn reset_current_resource(device: &Device) -> Option<Arc<dyn Resource>> {
    replace(device, None)
}

fn replace(device: &Device, resource: Option<Arc<dyn Resource>>) -> Option<Arc<dyn Resource>> {
    let mut current = CURRENT.lock();
    let old = current.iter().position(|(other, _)| other == device).map(|index| current.swap_remove(index).1);
    current.extend(resource.map(|resource| (device.clone(), resource)));
    old
}
