//! Writes traces as PyTorch's profiler does.

/// On CUDA device 0, and thread 1. `more` has further arguments, each after a comma.
pub fn memory(time: u64, address: u64, bytes: i64, more: &str) -> String {
    let args = format!(r#""Bytes": {bytes}, "Addr": {address}, "Device Type": 1, "Device Id": 0{more}"#);
    format!(r#"{{"ph": "i", "name": "[memory]", "pid": 5, "tid": 1, "ts": {time}.5, "args": {{{args}}}}}"#)
}

pub fn totals(allocated: u64, reserved: u64) -> String {
    format!(r#", "Total Allocated": {allocated}, "Total Reserved": {reserved}"#)
}

pub fn operator(category: &str, name: &str, thread: u64, start: u64, end: u64) -> String {
    let duration = end - start;
    format!(
        r#"{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": 5, "tid": {thread}, "ts": {start}, "dur": {duration}}}"#
    )
}

pub fn profile(events: impl IntoIterator<Item = String>) -> String {
    let events = Vec::from_iter(events).join(",\n");
    format!(
        "\n {{\"schemaVersion\": 1, \"deviceProperties\": [{{\"id\": 0}}], \"traceEvents\": [\n{events}\n], \"traceName\": \"t\"}}"
    )
}
