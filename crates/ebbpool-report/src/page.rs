//! Puts the page together. Text from a log is escaped here, and the script shows it only as text.

use crate::survey::Survey;
use crate::verdict::Verdict;
use crate::words::{self, Part};

const TEMPLATE: &str = include_str!("../page/page.html");
const STYLE: &str = include_str!("../page/style.css");

/// Each file uses only those above it.
const SCRIPT: &str = concat!(
    include_str!("../page/data.js"),
    include_str!("../page/format.js"),
    include_str!("../page/dom.js"),
    include_str!("../page/theme.js"),
    include_str!("../page/canvas.js"),
    include_str!("../page/summary.js"),
    include_str!("../page/stacks.js"),
    include_str!("../page/table.js"),
    include_str!("../page/moment.js"),
    include_str!("../page/blocks.js"),
    include_str!("../page/plot.js"),
    include_str!("../page/timeline.js"),
    include_str!("../page/streams.js"),
    include_str!("../page/heap.js"),
    include_str!("../page/map.js"),
    include_str!("../page/sums.js"),
    include_str!("../page/main.js"),
);

pub fn render(verdict: &Verdict, survey: &Survey) -> String {
    // With no `<` in it, no string can end its element or open a comment.
    let data = serde_json::to_string(survey).expect("every key is a name").replace('<', "\\u003c");
    // The sums go beside the rest. Both read with no script.
    let (tables, sentences): (Vec<_>, _) = words::parts(verdict).into_iter().partition(|part| part.name == "sums");
    let [tables, sentences] = [tables, sentences].map(|parts| parts.iter().map(markup).collect::<String>());
    let (title, headline) = (escape(&verdict.input.name), escape(&words::headline(verdict)));
    let texts = [("title", &*title), ("headline", &headline), ("sentences", &sentences), ("tables", &tables)];
    fill(TEMPLATE, &[&texts[..], &[("style", STYLE), ("script", SCRIPT), ("data", &data)]].concat())
}

fn markup(Part { name, heading, rows }: &Part) -> String {
    let wrap = |tag: &str, inner: &str| format!("<{tag}>{inner}</{tag}>\n");
    let cells = |tag, row: &[String]| row.iter().map(|cell| wrap(tag, &escape(cell))).collect::<String>();
    let body = match rows[0].len() {
        1 => wrap("ul", &rows.iter().map(|row| cells("li", row)).collect::<String>()),
        _ => wrap("table", &rows.iter().map(|row| wrap("tr", &cells("td", row))).collect::<String>()),
    };
    format!("<div class=\"part part-{name}\">{}{body}</div>\n", cells("h3", heading.as_slice()))
}

/// Replaces each `{{name}}` in one pass, so that no value is itself searched.
fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let mut parts = template.split("{{");
    let mut page = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = part.split_once("}}").expect("the template closes its names");
        let (_, value) = values.iter().find(|(known, _)| *known == name).expect("the template has only these names");
        page.extend([value, rest]);
    }
    page
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
