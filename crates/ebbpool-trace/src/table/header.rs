//! Finds a table's columns by their names.

use super::Row;
use crate::error::quote;

/// A row that may be a header.
pub(crate) struct Header<'a> {
    row: &'a Row<'a>,
    /// Without case, spaces or punctuation, so that `Size (bytes)` is `sizebytes`.
    names: Vec<String>,
}

impl<'a> Header<'a> {
    pub fn new(row: &'a Row<'a>) -> Self {
        let plain = |field: &[u8]| {
            let kept = field.iter().filter(|byte| byte.is_ascii_alphanumeric());
            kept.map(|byte| char::from(byte.to_ascii_lowercase())).collect()
        };
        Self { row, names: row.fields().map(plain).collect() }
    }

    /// The first column with one of these names.
    pub fn first(&self, aliases: &[&str]) -> Option<usize> {
        self.all(aliases).next()
    }

    /// For a column that the statistics rest on, of which there must not be two.
    pub fn only(&self, aliases: &[&str]) -> Result<Option<usize>, String> {
        match self.all(aliases).nth(1) {
            Some(second) => {
                Err(format!("the header has {} twice; remove one of those columns", quote(self.row.field(second))))
            }
            None => Ok(self.first(aliases)),
        }
    }

    pub fn required(&self, name: &str, aliases: &[&str]) -> Result<usize, String> {
        self.only(aliases)?.ok_or_else(|| format!("the header has no {name} column"))
    }

    /// The number of fields in a row, up to the last that has a name.
    pub fn width(&self) -> usize {
        (0..self.row.len()).rfind(|&index| !self.row.field(index).is_empty()).unwrap_or(0) + 1
    }

    fn all(&self, aliases: &[&str]) -> impl Iterator<Item = usize> {
        (0..self.names.len()).filter(move |&index| aliases.contains(&&*self.names[index]))
    }
}
