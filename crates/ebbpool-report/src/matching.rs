//! Which call site of one trace is which of another, although an edit has moved their lines.
//!
//! An edit keeps the order of a function's sites. So they are aligned as a diff aligns lines, by what they have in common.

use std::collections::BTreeMap;

/// Aligning takes the product of the two counts. A function with more sites than this is matched by line alone.
const MOST_ALIGNED: usize = 1000;

/// Each site's name, with the size of its largest block.
pub type Sizes = BTreeMap<String, u64>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Site<'a> {
    line: u32,
    name: &'a str,
    size: u64,
}

/// For each site of `now` that `before` has too, its name there.
pub fn earlier_names<'a>(before: &'a Sizes, now: &'a Sizes) -> BTreeMap<&'a str, &'a str> {
    let mut functions = BTreeMap::<_, [Vec<Site>; 2]>::new();
    for (side, sites) in [before, now].into_iter().enumerate() {
        for (name, &size) in sites {
            let (function, line) = place(name).unwrap_or((name, 0));
            functions.entry((function, line > 0)).or_default()[side].push(Site { line, name, size });
        }
    }
    let mut names = BTreeMap::new();
    for mut sides in functions.into_values() {
        sides.iter_mut().for_each(|side| side.sort_unstable());
        let [old, new] = sides;
        if old.len().max(new.len()) <= MOST_ALIGNED {
            names.extend(align(&old, &new));
        } else {
            names.extend(new.iter().filter(|site| before.contains_key(site.name)).map(|site| (site.name, site.name)));
        }
    }
    names
}

/// Takes the line off `FUNCTION (FILE:LINE)` or `FILE:LINE`. A label such as `layer:3` has none.
fn place(name: &str) -> Option<(&str, u32)> {
    let (function, line) = name.strip_suffix(')').or(name.contains('.').then_some(name))?.rsplit_once(':')?;
    Some((function, line.parse().ok()?))
}

/// The same size counts for more than the same line, which another site may have moved to.
fn likeness(old: Site, new: Site) -> u32 {
    1 + 2 * u32::from(old.line == new.line) + 3 * u32::from(old.size == new.size)
}

/// The pairs of a new name and an old one that keep both orders, and are the most alike in all.
fn align<'a>(old: &[Site<'a>], new: &[Site<'a>]) -> Vec<(&'a str, &'a str)> {
    // The best sum for the first `i` old sites and the first `j` new ones.
    let mut best = vec![vec![0; new.len() + 1]; old.len() + 1];
    for (i, &old) in old.iter().enumerate() {
        for (j, &new) in new.iter().enumerate() {
            best[i + 1][j + 1] = (best[i][j] + likeness(old, new)).max(best[i][j + 1]).max(best[i + 1][j]);
        }
    }
    let (mut i, mut j, mut pairs) = (old.len(), new.len(), Vec::new());
    while i > 0 && j > 0 {
        if best[i][j] == best[i - 1][j] {
            i -= 1;
        } else if best[i][j] == best[i][j - 1] {
            j -= 1;
        } else {
            (i, j) = (i - 1, j - 1);
            pairs.push((new[j].name, old[i].name));
        }
    }
    pairs
}
