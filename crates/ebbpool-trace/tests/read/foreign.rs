//! Files that are about GPU memory, but have no allocations in order.

use crate::common::{read, refusal};

#[test]
fn each_is_named_with_a_way_to_record_a_log() {
    let pprof = b"\x0a\x04\x08\x01\x10\x02\x32\x00\x32\x0ballocations\x32\x05count\x32\x05space\x32\x05bytes";
    let cases: [(&[u8], _, _); 9] = [
        (b"[7][10:00:00:000001][info  ] ----- RMM LOG BEGIN -----\n", "RMM's debug log", "logging=True"),
        (b"W tsl/framework/bfc_allocator.cc:485] Allocator ran out\n", "TensorFlow's dump", "TF_GPU_ALLOCATOR"),
        (b"\x0a\x09GPU_0_bfc\x12\x02\x08\x01", "a TensorFlow memory dump", "TF_GPU_ALLOCATOR"),
        (br#"{"memoryProfilePerAllocator": {}}"#, "a TensorFlow memory profile", "TF_GPU_ALLOCATOR"),
        (br#"{"traceEvents": [{"args": {"name": "/host:CPU"}}]}"#, "a trace of TensorFlow's", "TF_GPU_ALLOCATOR"),
        (b"W external/tsl/tsl/framework/bfc_allocator.cc:485]\n", "TensorFlow's dump", "XLA_PYTHON_CLIENT_ALLOCATOR"),
        (pprof, "a JAX device memory profile", "XLA_PYTHON_CLIENT_ALLOCATOR"),
        (b"torch.OutOfMemoryError: CUDA out of memory.\n", "PyTorch's error message", "_dump_snapshot"),
        ("<!doctype html><title>a · ebbpool report</title>".as_bytes(), "a page that ebbpool wrote", "give the log"),
    ];
    for (bytes, name, advice) in cases {
        let said = refusal(bytes);
        assert!(said.starts_with(&format!("it is {name}")) && said.contains(advice), "{said}");
    }
}

#[test]
fn the_last_failure_in_rmms_debug_log_is_named_however_late_it_comes() {
    let failure =
        |size: u64| format!("[7][10:00:00:000001][error ] [A][Stream 0x0][Upstream {size}B][FAILURE no room\x1b]\n");
    let log = failure(5).repeat(2000) + &failure(3 << 29);
    assert!(refusal(&log).contains(r#"1610612736 bytes (1.50 GiB) failed with "no room\u{1b}""#), "{}", refusal(&log));
    assert_eq!(read(failure(5) + "Action,Pointer,Size\nallocate,0x10,7\n").unwrap().figures().peak_live_bytes, 7);
}
