//! The library that `ebbpool run` preloads: the C library, and the functions that stand in front of the driver.
//!
//! Every process of the program loads it, shells included. So its start is cheap, and touches neither CUDA nor threads.

mod objects;
mod rebind;

use ebbpool_capi::{PlainCalls, ebbpool_run_start};
use ebbpool_run::variables;

// An unwinder of its own. The system's `libgcc_s` would be loaded ahead of a newer one that the program brings, as Julia does.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start;

extern "C" fn start() {
    let _ = std::panic::catch_unwind(|| {
        ebbpool_interposer::start();
        let serves_them = variables::is_on(variables::CUDA_MALLOC);
        // SAFETY: the library is never unloaded.
        let _ = unsafe { ebbpool_run_start((!serves_them).then_some(plain_calls)) };
    });
}

extern "C" fn plain_calls() -> PlainCalls {
    let (count, time) = ebbpool_interposer::plain_calls();
    PlainCalls { count, seconds: time.as_secs_f64() }
}
