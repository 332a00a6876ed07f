//! The blocks that are live at one moment, added up by call site, by stream and by size.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ebbpool::internal::Bytes;
use serde::Serialize;

use crate::census::{Census, Live};
use crate::sites::Sites;

const GROUPS: usize = 40;
const EARLIER: &str = "(allocated before the recording)";

/// Each class of size ends at this many times its start.
const CLASS_BITS: u32 = 2;

#[derive(Default, Serialize)]
pub struct Breakdown {
    bytes: u64,
    blocks: u64,
    by_site: Vec<Group>,
    by_stream: Vec<Group>,
    by_size: Vec<Group>,
}

#[derive(Default, Serialize)]
struct Group {
    name: String,
    bytes: u64,
    blocks: u64,
    /// The stack that has the most of its bytes.
    site: Option<u32>,
}

impl Group {
    fn add(&mut self, bytes: u64, blocks: u64) {
        self.bytes += bytes;
        self.blocks += blocks;
    }
}

impl Breakdown {
    pub fn new(census: &Census, streams: &[String], sites: &mut Sites) -> Self {
        let mut stacks: Vec<_> =
            sum_by(census, |block| Some((block.site?, sites.is_earlier(block)))).into_iter().collect();
        stacks.sort_by_key(|(_, group)| Reverse(group.bytes));
        let mut by_name = BTreeMap::<String, Group>::new();
        for ((site, is_earlier), stack) in stacks.into_iter().filter_map(|(site, stack)| Some((site?, stack))) {
            let first = Group { site: Some(site), ..Group::default() };
            let name = if is_earlier { EARLIER.into() } else { sites.name(site) };
            by_name.entry(name).or_insert(first).add(stack.bytes, stack.blocks);
        }
        let mut by_site = largest(by_name.into_iter().map(|(name, group)| Group { name, ..group }));
        by_site.iter_mut().for_each(|group| group.site = sites.number(group.site));

        let by_stream = sum_by(census, |block| usize::from(block.stream)).into_iter();
        let by_size = sum_by(census, |block| block.size.max(256).ilog2() / CLASS_BITS).into_iter();
        Self {
            bytes: census.live_bytes,
            blocks: census.blocks().count() as u64,
            by_site,
            by_stream: largest(by_stream.map(|(stream, group)| Group { name: streams[stream].clone(), ..group })),
            by_size: by_size.map(|(class, group)| Group { name: class_name(class), ..group }).collect(),
        }
    }
}

fn sum_by<K: Ord>(census: &Census, key: impl Fn(Live) -> K) -> BTreeMap<K, Group> {
    let mut groups = BTreeMap::<K, Group>::new();
    census.blocks().for_each(|(_, block)| groups.entry(key(block)).or_default().add(block.size, 1));
    groups
}

/// Largest first, with those past `GROUPS` as one.
fn largest(groups: impl Iterator<Item = Group>) -> Vec<Group> {
    let mut groups: Vec<_> = groups.collect();
    groups.sort_by_key(|group| Reverse(group.bytes));
    if groups.len() > GROUPS + 1 {
        let mut rest = Group { name: format!("{} others", groups.len() - GROUPS), ..Group::default() };
        groups.drain(GROUPS..).for_each(|group| rest.add(group.bytes, group.blocks));
        groups.push(rest);
    }
    groups
}

fn class_name(class: u32) -> String {
    let bound =
        |class: u32| Bytes(1u64.checked_shl(class * CLASS_BITS).unwrap_or(u64::MAX)).to_string().replace(".00", "");
    match class * CLASS_BITS {
        ..=8 => format!("under {}", bound(class + 1)),
        _ => format!("{} to {}", bound(class), bound(class + 1)),
    }
}
