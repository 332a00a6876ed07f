//! Writes pickles, from pieces that each leave one value on the stack.

pub type Piece = Vec<u8>;

pub fn pickle(root: Piece) -> Vec<u8> {
    [&b"\x80\x04"[..], &root, b"."].concat()
}

pub fn int(number: u64) -> Piece {
    [&b"\x8a\x09"[..], &number.to_le_bytes(), &[0]].concat()
}

pub fn text(text: &str) -> Piece {
    [&b"X"[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

pub fn list(items: impl IntoIterator<Item = Piece>) -> Piece {
    let items: Vec<_> = items.into_iter().collect();
    let batches = items.chunks(1000).flat_map(|batch| [&b"("[..], &batch.concat(), b"e"].concat());
    [b']'].into_iter().chain(batches).collect()
}

pub fn dict<'a>(entries: impl IntoIterator<Item = (&'a str, Piece)>) -> Piece {
    let entries: Vec<_> = entries.into_iter().flat_map(|(key, value)| [text(key), value].concat()).collect();
    [&b"}("[..], &entries, b"u"].concat()
}

/// Sets one more key of a dict.
pub fn with(dict: Piece, key: &str, value: Piece) -> Piece {
    [dict, text(key), value, b"s".into()].concat()
}

/// Also puts the value in the memo.
pub fn keep(piece: Piece) -> Piece {
    [piece, vec![0x94]].concat()
}

pub fn kept(index: u32) -> Piece {
    [&b"j"[..], &index.to_le_bytes()].concat()
}

pub fn frame(name: &str) -> Piece {
    dict([("name", text(name)), ("filename", text("a.py")), ("line", int(3))])
}

pub fn event(action: &str, address: u64, size: u64) -> Piece {
    dict([("action", text(action)), ("addr", int(address)), ("size", int(size)), ("stream", int(0))])
}

pub fn block(size: u64, state: &str) -> Piece {
    dict([("size", int(size)), ("state", text(state))])
}

pub fn segment(address: u64, size: u64, blocks: impl IntoIterator<Item = Piece>) -> Piece {
    dict([("device", int(0)), ("address", int(address)), ("total_size", int(size)), ("blocks", list(blocks))])
}

pub fn snapshot(segments: impl IntoIterator<Item = Piece>, events: impl IntoIterator<Item = Piece>) -> Piece {
    dict([("segments", list(segments)), ("device_traces", list([list(events)]))])
}
