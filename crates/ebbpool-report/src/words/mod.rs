//! The verdict in plain words, for the terminal and the page alike.

mod advice;
mod failures;
mod findings;
mod notes;
mod tables;
mod text;

use std::fmt;

pub use self::advice::advice;
pub use self::failures::explain;
pub use self::findings::headline;
pub use self::notes::warnings;
pub use self::text::limit;
use crate::verdict::Verdict;

/// One paragraph, list or table below the headline.
pub struct Part {
    /// Its class in the page.
    pub name: &'static str,
    pub heading: Option<String>,
    /// Sentences, each a row of one cell, or the rows of a table whose last column is a name.
    pub rows: Vec<Vec<String>>,
}

/// In the order in which the terminal has them. None is empty.
pub fn parts(verdict: &Verdict) -> Vec<Part> {
    let sentences = |name, heading: Option<&str>, sentences: Vec<String>| Part {
        name,
        heading: heading.map(Into::into),
        rows: sentences.into_iter().map(|sentence| vec![sentence]).collect(),
    };
    let warnings = verdict.warnings.iter().map(|warning| format!("Warning: {warning}")).collect();
    let failures = failures::shown(verdict).map(|failure| explain(verdict, failure)).collect();
    let parts = [
        sentences("warnings", None, warnings),
        sentences("failures", None, failures),
        tables::at_peak(verdict),
        tables::at_failure(verdict),
        sentences("figures", None, findings::sentences(verdict)),
        sentences("devices", None, findings::devices(verdict)),
        tables::against(verdict),
        sentences("advice", Some("What would help"), verdict.advice.clone()),
        sentences("notes", None, notes::notes(verdict)),
    ];
    parts.into_iter().filter(|part| !part.rows.is_empty()).collect()
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", headline(self))?;
        for Part { heading, rows, .. } in parts(self) {
            writeln!(f)?;
            heading.iter().try_for_each(|heading| writeln!(f, "{heading}:"))?;
            let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
            for (last, others) in rows.iter().filter_map(|row| row.split_last()) {
                f.write_str(if heading.is_none() {
                    ""
                } else if others.is_empty() {
                    "- "
                } else {
                    "  "
                })?;
                others.iter().enumerate().try_for_each(|(column, cell)| write!(f, "{cell:>0$}  ", width(column)))?;
                writeln!(f, "{last}")?;
            }
        }
        Ok(())
    }
}
