//! Tells an allocation log from a table of lifetimes by its header, and explains why a text is neither.

use crate::source::{Cut, Source};
use crate::table::{Header, Row, Table};
use crate::{Error, ReadOptions, Trace, foreign, lifetimes, rmm};

const LOG_HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";
const LIFETIMES_HEADER: &str = "id,lower,upper,size";

pub(crate) fn read(text: Source<'_>, cut: Cut, options: &ReadOptions) -> Result<Trace, Error> {
    let mut search = Search::default();
    let table = Table::open(text, cut, |row| search.consider(row))?;
    match (table, search.found) {
        (Ok(table), Some(Columns::Log(columns))) => rmm::read(table, columns, options),
        (Ok(table), Some(Columns::Lifetimes(columns))) => lifetimes::read(table, columns, options),
        (table, _) => {
            table.err().map_or(Ok(()), foreign::refuse)?;
            Err(search.miss.unwrap_or_else(|| {
                Error::NotALog(format!("there is no header such as {LOG_HEADER} or {LIFETIMES_HEADER} near its start"))
            }))
        }
    }
}

enum Columns {
    Log(rmm::Columns),
    Lifetimes(lifetimes::Columns),
}

#[derive(Default)]
struct Search {
    found: Option<Columns>,
    /// The first near miss, to explain a failure.
    miss: Option<Error>,
    /// The first lines that look like rows of each format. A header below one would leave rows out.
    first_event: Option<u64>,
    first_buffer: Option<u64>,
}

impl Search {
    fn consider(&mut self, row: &Row) -> bool {
        let (header, line) = (Header::new(row), row.line);
        let columns = match (rmm::Columns::from_header(&header), lifetimes::Columns::from_header(&header)) {
            (Some(Ok(columns)), _) => Columns::Log(columns),
            (_, Some(Ok(columns))) => Columns::Lifetimes(columns),
            (_, Some(Err(cause))) | (Some(Err(cause)), _) => {
                self.miss.get_or_insert(Error::Line { line, cause });
                return false;
            }
            (None, None) => {
                if rmm::looks_like_an_event(row) {
                    self.first_event.get_or_insert(line);
                    self.miss.get_or_insert_with(|| no_header(line, LOG_HEADER));
                } else if lifetimes::looks_like_a_buffer(row) {
                    self.first_buffer.get_or_insert(line);
                }
                return false;
            }
        };
        match (&columns, self.first_event, self.first_buffer) {
            (_, Some(_), _) => {}
            (Columns::Lifetimes(_), _, Some(line)) => self.miss = Some(no_header(line, LIFETIMES_HEADER)),
            _ => self.found = Some(columns),
        }
        self.found.is_some()
    }
}

fn no_header(line: u64, usual: &str) -> Error {
    Error::Line { line, cause: format!("no header comes before this row; put back the file's own, such as {usual}") }
}
