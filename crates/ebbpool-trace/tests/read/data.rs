//! Real files give the figures that are listed for them. The files are not ours to copy, so they may be absent.

use std::fs;
use std::path::PathBuf;

#[test]
fn every_listed_file_gives_its_figures() {
    let beside = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    let named = std::env::var_os("EBBPOOL_TEST_DATA").map(PathBuf::from);
    let Some(folder) = named.or_else(|| Some(beside()).filter(|folder| folder.exists())) else {
        eprintln!("skipped: there is no ../shared/data, and EBBPOOL_TEST_DATA names no other folder");
        return;
    };
    let mut checked = 0;
    for line in fs::read_to_string(folder.join("README.md")).unwrap().lines() {
        let cells: Vec<_> = line.trim_matches('|').split('|').map(str::trim).collect();
        let numbers: Result<Vec<u64>, _> = cells[1..].iter().map(|cell| cell.replace(',', "").parse()).collect();
        let (name, Ok(expected @ [_, ..])) = (cells[0], numbers.as_deref()) else { continue };
        let trace =
            crate::common::read(fs::read(folder.join(name)).unwrap()).unwrap_or_else(|error| panic!("{name}: {error}"));
        let f = trace.figures();
        let found =
            [f.allocations, f.frees, f.unmatched_frees, f.recorded_failures, f.peak_live_bytes, f.end_live_bytes];
        assert_eq!(found, expected, "{name}");
        checked += 1;
    }
    assert!(checked > 0, "the README lists no files");
}
