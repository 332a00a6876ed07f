//! The blocks that are live at one moment, added up under their call sites' names.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ebbpool::internal::Bytes;
use ebbpool_trace::Details;
use serde::Serialize;

use crate::census::{Census, Live, Origin};
use crate::names;

/// Some blocks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Sum {
    /// Their sizes, added up.
    pub bytes: u64,
    /// How many they are.
    pub blocks: u64,
}

impl Sum {
    pub(crate) fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.blocks += other.blocks;
    }
}

/// What one call site has live.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SiteSum {
    /// Its name.
    pub site: String,
    /// Its blocks.
    #[serde(flatten)]
    pub sum: Sum,
    /// The stacks that have this name, largest first.
    #[serde(skip)]
    pub(crate) stacks: Vec<(Origin, Sum)>,
}

pub fn sum_by<K: Ord>(census: &Census, key: impl Fn(Live) -> K) -> BTreeMap<K, Sum> {
    let mut sums = BTreeMap::<K, Sum>::new();
    census
        .blocks()
        .for_each(|(_, block)| sums.entry(key(block)).or_default().add(Sum { bytes: block.size, blocks: 1 }));
    sums
}

/// Largest first.
pub fn by_site(census: &Census, details: &Details) -> Vec<SiteSum> {
    let mut by_name = BTreeMap::<String, Vec<_>>::new();
    for (origin, sum) in sum_by(census, |block| block.origin) {
        by_name.entry(names::name(details, origin)).or_default().push((origin, sum));
    }
    ranked(by_name.into_iter().map(|(site, mut stacks)| {
        stacks.sort_by_key(|(_, sum)| Reverse(sum.bytes));
        let mut sum = Sum::default();
        stacks.iter().for_each(|&(_, part)| sum.add(part));
        SiteSum { site, sum, stacks }
    }))
}

/// Largest first. In a file with no call sites, the sizes are all that tells blocks apart.
pub fn by_size(census: &Census) -> Vec<SiteSum> {
    let mut by_name = BTreeMap::<String, Sum>::new();
    for (size, sum) in sum_by(census, |block| block.size) {
        by_name.entry(size_name(size)).or_default().add(sum);
    }
    ranked(by_name.into_iter().map(|(site, sum)| SiteSum { site, sum, stacks: Vec::new() }))
}

pub fn size_name(size: u64) -> String {
    format!("{} each", Bytes(size))
}

fn ranked(sums: impl Iterator<Item = SiteSum>) -> Vec<SiteSum> {
    let mut sums: Vec<_> = sums.collect();
    sums.sort_by_key(|one| Reverse(one.sum.bytes));
    sums
}
