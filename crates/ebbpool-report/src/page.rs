//! Puts the page together. Text from a log is escaped here, and the script shows it only as text.

use crate::diagnosis::Cause;
use crate::survey::Survey;
use crate::verdict::Verdict;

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
    include_str!("../page/moment.js"),
    include_str!("../page/plot.js"),
    include_str!("../page/timeline.js"),
    include_str!("../page/heap.js"),
    include_str!("../page/map.js"),
    include_str!("../page/tables.js"),
    include_str!("../page/main.js"),
);

pub fn render(verdict: &Verdict, survey: &Survey) -> String {
    // With no `<` in it, no string can end its element or open a comment.
    let data = serde_json::to_string(survey).expect("every key is a name").replace('<', "\\u003c");
    let (title, words) = (escape(&verdict.input.name), words(verdict));
    fill(TEMPLATE, &[("title", &title), ("style", STYLE), ("script", SCRIPT), ("verdict", &words), ("data", &data)])
}

/// It reads with no script.
fn words(verdict: &Verdict) -> String {
    let wrap = |open: &str, text: &str, close: &str| format!("<{open}>{}</{close}>\n", escape(text));
    let list =
        |class, items: String| if items.is_empty() { items } else { format!("<ul class=\"{class}\">\n{items}</ul>\n") };
    let failures = verdict.shown_failures().map(|failure| {
        let class = if failure.cause == Cause::Fragmentation { "fragmentation" } else { "exhaustion" };
        wrap(&format!("li class=\"{class}\""), &verdict.explain(failure), "li")
    });
    [
        wrap("h2", &verdict.headline(), "h2"),
        verdict.sentences().iter().map(|sentence| wrap("p", sentence, "p")).collect(),
        list("failures", failures.collect()),
        list("notes", verdict.notes().iter().map(|note| wrap("li", note, "li")).collect()),
    ]
    .concat()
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
