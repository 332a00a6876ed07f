//! The log's optional last column, which says where the program asked for each block.

use std::ffi::CStr;
use std::sync::OnceLock;

/// What the header gains.
pub const COLUMN: &str = ",Location";

/// As much as readers keep, in characters of up to four bytes. The end of a path says the most.
const MAX_CHARACTERS: usize = 255;

/// Gives the [`field`] for a request to the client of this name.
type Namer = Box<dyn Fn(&CStr) -> Option<String> + Send + Sync>;

static NAMER: OnceLock<Namer> = OnceLock::new();

pub fn set_namer(namer: impl Fn(&CStr) -> Option<String> + Send + Sync + 'static) {
    NAMER.get_or_init(|| Box::new(namer));
}

pub fn namer() -> Option<&'static Namer> {
    NAMER.get()
}

/// `text` as one quoted field on one line, which no spreadsheet takes for a formula.
pub fn field(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    let text = text[text.char_indices().nth_back(MAX_CHARACTERS - 1).map_or(0, |(start, _)| start)..].trim_start();
    let guard = if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\"").replace(char::is_control, "?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_stays_one_field_of_text() {
        assert_eq!(field(b"/a b/train.py:7"), r#""/a b/train.py:7""#);
        assert_eq!(field(b" =1,\"x\"\n\xff.py:7"), "\"'=1,\"\"x\"\"?\u{fffd}.py:7\"");
        let long = field(format!("{}.py:7", "é".repeat(999)).as_bytes());
        assert!(long.ends_with("é.py:7\"") && long.chars().count() == MAX_CHARACTERS + 2);
    }
}
