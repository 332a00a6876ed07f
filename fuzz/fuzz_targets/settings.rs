//! Settings, one a line, are refused with a cause or give a pool that works.

#![no_main]

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

use ebbpool_capi::*;

/// The last value of a setting counts. So no file is written, and no GPU is opened.
const LAST: [&CStr; 3] = [c"backend=host", c"log=", c"history="];

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let lines: Vec<_> = text.split(|&byte| byte == b'\n').filter_map(|line| CString::new(line).ok()).collect();
    let given = lines.iter().filter(|line| !line.is_empty()).map(|line| line.as_ptr());
    let settings: Vec<_> = given.chain(LAST.map(CStr::as_ptr)).chain([null()]).collect();
    let (mut pool, mut pointer) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the list is strings and then null, and each result is used only after its call has succeeded.
    unsafe {
        let status = ebbpool_pool_create(settings.as_ptr(), Some(&mut pool));
        if status != EBBPOOL_OK {
            let cause = CStr::from_ptr(ebbpool_last_error());
            assert!(matches!(status, EBBPOOL_INVALID_ARGUMENT | EBBPOOL_OUT_OF_MEMORY), "{status:?}: {cause:?}");
            return assert!(!cause.is_empty());
        }
        let pool = pool.assume_init();
        assert_eq!(ebbpool_allocate(pool.as_ref(), 1, null_mut(), Some(&mut pointer)), EBBPOOL_OK);
        assert_eq!(ebbpool_free(pool.as_ref(), pointer.assume_init()), EBBPOOL_OK);
        assert_eq!(ebbpool_pool_release(pool), EBBPOOL_OK);
    }
});
