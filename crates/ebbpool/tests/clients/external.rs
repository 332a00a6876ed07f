//! Memory that a library has from another allocator.

use crate::rig::{Rig, out_of_memory};
use crate::{GIB, MIB, library};

cases!(on [sim, cuda]:
    it_shares_the_pools_limit_with_every_library,
    it_counts_against_its_librarys_own_limit_alone,
    with_no_limit_it_takes_nothing_from_the_pool,
);

fn it_shares_the_pools_limit_with_every_library(rig: &Rig) {
    let pool = rig.pool_within(GIB);
    let ([own], [other]) = (library(rig, &pool), library(rig, &pool));
    other.free(other.filled(rig, GIB).block);
    own.client.add_external(600 * MIB).unwrap();
    assert!(pool.stats().held_bytes <= 424 * MIB && pool.stats().external_bytes == 600 * MIB);
    let lack = out_of_memory(other.allocate(500 * MIB));
    assert_eq!((lack.live_bytes, lack.limit_bytes), (600 * MIB, Some(GIB)));
    let kept = other.filled(rig, 400 * MIB);
    assert_eq!(out_of_memory(own.client.add_external(100 * MIB)).requested_bytes, 100 * MIB);
    assert!(own.client.remove_external(601 * MIB).is_err());
    own.client.remove_external(600 * MIB).unwrap();
    assert!(other.allocate(600 * MIB).is_ok() && rig.is_intact(&kept, &other.stream));
}

fn it_counts_against_its_librarys_own_limit_alone(rig: &Rig) {
    let pool = rig.pool();
    let ([own], [other]) = (library(rig, &pool), library(rig, &pool));
    own.client.set_limit(Some(100 * MIB)).unwrap();
    own.free(own.allocate(100 * MIB).unwrap());
    own.client.add_external(60 * MIB).unwrap();
    out_of_memory(own.allocate(41 * MIB));
    let _kept = (own.allocate(40 * MIB).unwrap(), other.allocate(200 * MIB).unwrap());
    out_of_memory(own.client.add_external(1));
    let stats = own.client.stats();
    assert_eq!((stats.live_bytes, stats.held_bytes, stats.retries), (100 * MIB, 100 * MIB, 1));
}

/// Its owner may have unmapped it, as an inference server does while it sleeps.
fn with_no_limit_it_takes_nothing_from_the_pool(rig: &Rig) {
    let pool = rig.pool();
    let [own] = library(rig, &pool);
    own.client.add_external(1 << 50).unwrap();
    out_of_memory(own.client.add_external(u64::MAX));
    assert!(own.allocate(GIB).is_ok());
}
