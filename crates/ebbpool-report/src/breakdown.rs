//! The page's tables of the blocks that are live at one moment, by call site and by size.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ebbpool::internal::Bytes;
use ebbpool_trace::Details;
use serde::Serialize;

use crate::census::{Census, Origin};
use crate::names;
use crate::ranking::{self, SiteSum, Sum};
use crate::sites::Sites;

const GROUPS: usize = 40;
const PATHS: usize = 5;

/// Each class of size ends at this many times its start.
const CLASS_BITS: u32 = 2;

#[derive(Default, Serialize)]
pub struct Breakdown {
    bytes: u64,
    blocks: u64,
    by_site: Vec<Group>,
    by_size: Vec<Group>,
}

#[derive(Default, Serialize)]
struct Group {
    name: String,
    #[serde(flatten)]
    sum: Sum,
    /// How many different stacks it sums.
    stacks: usize,
    /// The largest of the ways in which the user's own code got there.
    paths: Vec<CallPath>,
}

#[derive(Serialize)]
struct CallPath {
    /// The stack that has the most of its bytes.
    site: u32,
    #[serde(flatten)]
    sum: Sum,
}

impl Breakdown {
    pub fn new(census: &Census, details: &Details, sites: &mut Sites) -> Self {
        let mut sums = if details.site_of.is_empty() { Vec::new() } else { ranking::by_site(census, details) };
        let rest = sums.split_off(if sums.len() > GROUPS + 1 { GROUPS } else { sums.len() });
        let mut by_site = Vec::from_iter(sums.into_iter().map(|one| Group::of_site(one, details, sites)));
        if !rest.is_empty() {
            let mut others = Group { name: format!("{} others", rest.len()), ..Group::default() };
            rest.iter().for_each(|one| others.sum.add(one.sum));
            by_site.push(others);
        }
        let by_size = ranking::sum_by(census, |block| block.size.max(256).ilog2() / CLASS_BITS).into_iter();
        let by_size = by_size.map(|(class, sum)| Group { name: class_name(class), sum, ..Group::default() }).collect();
        Self { bytes: census.live_bytes, blocks: census.blocks().count() as u64, by_site, by_size }
    }
}

impl Group {
    fn of_site(SiteSum { site: name, sum, stacks }: SiteSum, details: &Details, sites: &mut Sites) -> Self {
        let mut paths = BTreeMap::new();
        for &(origin, sum) in &stacks {
            let path = if let Origin::Site(site) = origin { Ok(names::own_frames(details, site)) } else { Err(origin) };
            paths.entry(path).or_insert((origin, Sum::default())).1.add(sum);
        }
        let mut paths = Vec::from_iter(paths.into_values());
        paths.sort_by_key(|(_, sum)| Reverse(sum.bytes));
        let paths =
            paths.into_iter().take(PATHS).map(|(origin, sum)| CallPath { site: sites.number(origin), sum }).collect();
        Self { name, sum, stacks: stacks.iter().filter(|(origin, _)| matches!(origin, Origin::Site(_))).count(), paths }
    }
}

fn class_name(class: u32) -> String {
    let bound =
        |class: u32| Bytes(1u64.checked_shl(class * CLASS_BITS).unwrap_or(u64::MAX)).to_string().replace(".00", "");
    match class * CLASS_BITS {
        ..=8 => format!("under {}", bound(class + 1)),
        _ => format!("{} to {}", bound(class), bound(class + 1)),
    }
}
