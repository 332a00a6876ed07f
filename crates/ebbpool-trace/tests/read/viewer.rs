//! Reading the snapshot in the page of PyTorch's viewer.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::common::python::{event, pickle, snapshot};
use crate::common::{endless_refusal, read, refusal};

fn entry(pickle: &[u8], padding: usize) -> String {
    format!(r#"{{"name": "a.pickle", "base64": "{}"}}"#, STANDARD.encode([pickle, &vec![0; padding]].concat()))
}

fn page(entries: &str) -> String {
    format!("\n<!DOCTYPE html>\n<p class=\"base64\">Memory</p>\n<script>show([{entries}], \"timeline\")</script>\n")
}

fn events(count: u64) -> Vec<u8> {
    pickle(snapshot([], (1..=count).map(|index| event("alloc", index << 20, index))))
}

#[test]
fn a_page_gives_what_its_pickle_does() {
    // It is longer than any buffer on the way.
    let pickle = events(2000);
    let expected = read(&pickle).unwrap();
    for padding in 0..=3 {
        assert_eq!(read(page(&entry(&pickle, padding))).unwrap(), expected);
    }
    let saved = format!("\u{FEFF}<!-- saved by a browser -->{}", page(&entry(&pickle, 1))).replace('\n', "\r\n");
    assert_eq!(read(Vec::from_iter(saved.encode_utf16().flat_map(u16::to_be_bytes))).unwrap(), expected);
}

#[test]
fn a_page_with_no_whole_snapshot_or_several_is_refused() {
    let one = entry(&events(3), 1);
    let whole = page(&one);
    for (text, cause) in [
        (page(""), "a web page with no snapshot"),
        (page(&format!("{one}, {one}")), "the page has several"),
        (whole[..whole.len() - 100].into(), "the page ends inside it"),
        (whole.replacen("AAAA", "AA\x1bA", 1), "base64 in the page is damaged"),
        (page(&entry(&events(3), 4)), "more follows its end"),
    ] {
        assert!(refusal(&text).contains(cause), "no {cause:?} in {}", refusal(&text));
    }
    assert!(endless_refusal(b"<html>", b"<p>\"text\"").contains("first 16 MiB"));
}
