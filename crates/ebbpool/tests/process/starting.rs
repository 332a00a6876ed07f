//! A driver that is missing, old or broken, or that has no device. Only where there is no GPU may the host stand in.

use ebbpool::{Backend, Device, Error, Pool, Stream};

use crate::assert_fails;
use crate::child::{Library, forked, with_library};

fn assert_works(device: &Device) {
    let (pool, stream) = (Pool::new(device).unwrap(), Stream::new(device).unwrap());
    assert_eq!(pool.from_host(&[1, 2], &stream).unwrap().to_vec(&stream).unwrap(), [1, 2]);
}

fn assert_no_gpu(cause: &str) {
    let check = |()| {
        assert_fails(Device::cuda(0), cause);
        assert_fails(Device::auto(1), cause);
        assert!(matches!(Device::cuda(0), Err(Error::Unavailable(_))));
        assert_eq!((Device::auto(0).unwrap().backend(), Device::current_ordinal()), (Backend::Host, 0));
        assert_works(&Device::auto(0).unwrap());
    };
    check(());
    forked((), check);
}

fn assert_unusable(cause: &str) {
    assert_fails(Device::cuda(0), cause);
    assert_fails(Device::auto(0), cause);
    assert_eq!(Device::current_ordinal(), 0);
    assert_works(&Device::host().unwrap());
}

fn with_setting(name: &str, value: &str, case: fn()) {
    with_library(Library::Standin(&[]), &[(name, value)], case);
}

#[test]
fn with_no_driver_the_host_stands_in_and_a_gpu_is_refused() {
    with_library(Library::Unloadable, &[], || assert_no_gpu("driver could not be loaded"));
}

#[test]
fn with_no_device_the_host_stands_in_and_a_gpu_is_refused() {
    for (name, value) in [("STANDIN_INIT", "100"), ("STANDIN_INIT", "34"), ("STANDIN_DEVICES", "0")] {
        with_setting(name, value, || assert_no_gpu("finds no device"));
    }
}

#[test]
fn a_gpu_past_the_last_is_refused() {
    with_setting("STANDIN_DEVICES", "2", || assert_fails(Device::auto(2), "no GPU 2: the driver shows 2"));
}

#[test]
fn a_driver_of_a_low_version_is_refused() {
    with_setting("STANDIN_VERSION", "11080", || assert_unusable("too old: it is for CUDA 11.8"));
}

#[test]
fn a_driver_that_lacks_a_call_is_refused() {
    let library = Library::Standin(&["-DcuStreamGetId=absent"]);
    with_library(library, &[], || assert_unusable("too old: it lacks cuStreamGetId"));
}

#[test]
fn the_oldest_driver_that_is_accepted_works_without_the_later_calls() {
    with_library(Library::Standin(&["-DcuCtxRecordEvent=absent"]), &[("STANDIN_VERSION", "12000")], || {
        let (device, stream) = crate::gpu();
        let pool = Pool::new(&device).unwrap();
        pool.free_after(pool.allocate(1, &stream).unwrap(), &stream, ebbpool::After::Device).unwrap();
        assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
    });
}

#[test]
fn a_driver_that_fails_to_start_is_reported() {
    with_setting("STANDIN_INIT", "803", || assert_unusable("(code 803)"));
}

#[test]
fn a_driver_that_another_library_started_before_a_fork_is_explained() {
    with_setting("STANDIN_INIT", "3", || assert_unusable("fork"));
}
