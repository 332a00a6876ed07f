//! Reading tables of buffer lifetimes.

use crate::common::{read, refusal, sites, sizes};
use ebbpool_trace::Format;

const TABLE: &str = "id,lower,upper,size\nlate,4,19,300\nb,0,4,10\na,0,6,20\n";

#[test]
fn at_one_step_frees_come_first() {
    let trace = read(TABLE).unwrap();
    assert_eq!((trace.format(), sizes(&trace)), (Format::Lifetimes, vec![10, 20, -10, 300, -20, -300]));
    assert_eq!(sites(&trace), ["b@:0", "a@:0", "late@:0"]);
    assert!(trace.details().addresses.is_empty() && trace.details().seconds.is_empty());
}

#[test]
fn the_ways_that_people_save_a_table_give_the_same_trace() {
    let each_line = |change: fn(&str) -> String| TABLE.lines().map(|line| change(line) + "\n").collect::<String>();
    for table in [
        format!("\u{feff}Plan 3\n\n{}", TABLE.replace(',', ";").replace('\n', "\r\n")),
        TABLE.replace("id,lower,upper,size", "ID,Lower,UPPER,Size (bytes)"),
        TABLE.replace("b,", "id,lower,upper,size\nb,"),
        each_line(|line| line.rsplit(',').collect::<Vec<_>>().join("\t")),
        each_line(|line| format!("{line},{}", if line.starts_with("id") { "address,gaps" } else { "64," })),
    ] {
        assert_eq!(read(&table).unwrap(), read(TABLE).unwrap(), "{table}");
    }
}

#[test]
fn a_buffer_with_no_size_or_no_life_is_skipped() {
    let trace = read(format!("{TABLE}c,1,2,0\nd,3,3,5000\n")).unwrap();
    assert_eq!((trace.ops(), trace.figures().never_live), (read(TABLE).unwrap().ops(), 1));
}

#[test]
fn what_would_give_wrong_figures_is_refused() {
    for (table, expected) in [
        (format!("{TABLE}c,5,4,1\n"), "line 5: upper 4 is below lower 5"),
        (format!("{TABLE}Total,4,19,330\n"), "line 5: \"Total\" looks like a row of totals"),
        (format!("{TABLE}Summe,4,29,330\n"), "line 5: \"Summe\" looks like a row of totals"),
        (format!("c,1,2,3\n{TABLE}"), "line 1: no header comes before this row"),
        (TABLE.replace("300", "3E+2"), "line 2: size \"3E+2\" may have lost digits"),
        (TABLE.replace("300", "18446744073709551615"), "line 2: Size 18446744073709551615 takes"),
        (TABLE.replace("upper", "end"), "line 1: the header has no upper column"),
        ("id,lower,upper,size,gaps\na,0,9,1,3-5\n".into(), "line 2: gaps \"3-5\" cannot be replayed"),
    ] {
        let error = refusal(table);
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_last_line_with_no_end_is_skipped_or_pointed_out() {
    let last = "c,10,20,4096";
    for length in 1..=last.len() {
        let f = read(format!("{TABLE}{}", &last[..length])).unwrap().figures().clone();
        let expected = if length <= "c,10,20,".len() { (3, Some(5), None) } else { (4, None, Some(5)) };
        assert_eq!((f.allocations, f.cut_off_line, f.unended_line), expected, "cut at {length}");
    }
    assert_eq!(read("size,lower,upper\n1,10,2").unwrap().figures().cut_off_line, Some(2));
}
