//! Names the files that are about GPU memory but have no allocations in order, and says how to record some.

use std::io::Read;

use memchr::memmem;

use crate::Error;
use crate::error::quote;

/// How much of a page or of JSON is kept, to name it if it proves to be nothing that can be read.
pub(crate) const START_BYTES: u64 = 64 << 10;

/// How much of a file is searched.
const SEARCHED_BYTES: u64 = 16 << 20;

const FOR_RMM: &str = "to record an allocation log, call rmm.reinitialize(logging=True, log_file_name=\"run.csv\") or use \
                       RMM's logging_resource_adaptor";
const FOR_TENSORFLOW: &str =
    "to record a log of TensorFlow, run `TF_GPU_ALLOCATOR=cuda_malloc_async ebbpool run --log run.csv SCRIPT`";
const FOR_JAX: &str =
    "to record a log of JAX, run `XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async ebbpool run --log run.csv SCRIPT`";
const FOR_PYTORCH: &str = "to record a snapshot, call torch.cuda.memory._record_memory_history() at the start, and \
                           torch.cuda.memory._dump_snapshot(\"run.pickle\") at the end";

/// The marks that a file must all have, what it then is, and what to do.
type Kind = (&'static [&'static [u8]], &'static str, &'static [&'static str]);

/// The first that fits counts. TensorFlow and JAX share an allocator and a profiler, so some files may be from either.
const KINDS: [Kind; 12] = [
    (&["· ebbpool report</title>".as_bytes()], "a page that ebbpool wrote", &["give the log that it was made from"]),
    (&[b"RMM LOG BEGIN"], "RMM's debug log", &[FOR_RMM]),
    (&[b"[A][Stream "], "RMM's debug log", &[FOR_RMM]),
    // The strings of a pprof profile, each after its field's number and its length.
    (&[b"\x32\x0ballocations", b"\x32\x05space"], "a JAX device memory profile, of one moment", &[FOR_JAX]),
    (&[b"bfc_allocator.cc", b"jax"], "JAX's dump of its allocator, of one moment", &[FOR_JAX]),
    (&[b"bfc_allocator.cc", b"tensorflow"], "TensorFlow's dump of its allocator, of one moment", &[FOR_TENSORFLOW]),
    (&[b"bfc_allocator.cc"], "TensorFlow's dump of its allocator or JAX's, of one moment", &[FOR_TENSORFLOW, FOR_JAX]),
    (&[b"GPU_", b"_bfc"], "a TensorFlow memory dump or profile, or one of JAX", &[FOR_TENSORFLOW, FOR_JAX]),
    (&[b"memoryProfilePerAllocator"], "a TensorFlow memory profile, or one of JAX", &[FOR_TENSORFLOW, FOR_JAX]),
    (&[b"/host:CPU"], "a trace of TensorFlow's or JAX's profiler", &[FOR_TENSORFLOW, FOR_JAX]),
    (&[b"CUDA out of memory"], "PyTorch's error message", &[FOR_PYTORCH]),
    (&[b"PyTorch CUDA memory summary"], "PyTorch's memory summary", &[FOR_PYTORCH]),
];

/// Fails if `input` is one of the files known here.
pub(crate) fn refuse(input: impl Read) -> Result<(), Error> {
    let mut text = Vec::new();
    // What could be read may be enough, and otherwise the caller has an error of its own.
    let _ = input.take(SEARCHED_BYTES).read_to_end(&mut text);
    match KINDS.iter().find(|(marks, ..)| marks.iter().all(|mark| memmem::find(&text, mark).is_some())) {
        Some((_, kind, advice)) => Err(Error::Foreign(format!(
            "it is {kind}, not a log of allocations{}; {}",
            rmm_failure(&text).unwrap_or_default(),
            advice.join("; ")
        ))),
        None => Ok(()),
    }
}

/// The last line such as `[A][Stream 0x1][Upstream 1024B][FAILURE cause]`, in words.
fn rmm_failure(text: &[u8]) -> Option<String> {
    let (before, after) = text.split_at(memmem::rfind(text, b"B][FAILURE")?);
    let digits = before.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let size: u64 = str::from_utf8(&before[before.len() - digits..]).ok()?.parse().ok()?;
    let cause = after["B][FAILURE".len()..].split(|byte| b"]\r\n".contains(byte)).next()?.trim_ascii();
    let cause = if cause.is_empty() { String::new() } else { format!(" with {}", quote(cause)) };
    Some(format!(". In it a request for {size} bytes ({:.2} GiB) failed{cause}", size as f64 / f64::from(1 << 30)))
}
