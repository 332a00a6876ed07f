//! Memory that goes to other processes: its bytes, how long it lasts, and what is refused.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ebbpool::{Device, IpcHandle, Pool, Stream, ipc_cancel, ipc_collect};
use ebbpool_kernels::Kernels;

use crate::child::{self, Library};
use crate::peer::{Peer, filled, limit_files, open_files, start, values};
use crate::{MIB, assert_fails, driver, wait_until};

cases!(on [host, standin, cuda]:
    each_process_sees_the_others_writes_and_no_neighbour_changes,
    a_block_of_moved_pages_arrives_whole,
    memory_is_not_reused_until_its_last_importer_closes_it,
    memory_comes_back_unasked_when_its_importer_is_killed_though_a_fork_of_that_lives,
    a_request_that_would_fail_takes_what_an_importer_has_just_closed,
    an_import_outlives_its_exporter,
    an_export_keeps_its_pool_open,
    a_handle_works_while_its_memory_lives_and_is_then_stale,
    what_cannot_be_exported_or_imported_says_why,
    a_close_during_a_capture_is_put_off_to_its_end,
    threads_export_and_import_at_once,
);
cases!(on [host, cuda]:
    a_compaction_leaves_exported_handles_whole,
    a_large_model_needs_few_descriptors,
    a_trainer_that_sends_every_step_holds_steady,
);
cases!(on [host]: running_out_of_descriptors_is_an_error_that_passes, a_forked_child_imports_and_exports_for_itself);
cases!(on [host]: an_importer_that_is_slow_to_end_holds_up_no_other_memory);
cases!(on [standin, cuda]: an_import_waits_for_the_exporters_work_and_a_close_for_the_importers);
cases!(on [standin]: an_import_gives_everything_back_to_the_driver);

fn live_after_collecting(pool: &Pool) -> u64 {
    // One collection gives up after a second, which a busy machine can take to end a process.
    (0..3).for_each(|_| ipc_collect());
    pool.stats().live_bytes
}

/// Overwrites all the pool's free memory, and releases it.
fn churn(pool: &Pool, stream: &Stream) {
    drop([64 * MIB, 3 * MIB, 1000].map(|size| filled(pool, size, 0xFF, stream)));
    pool.trim(0).unwrap();
}

fn each_process_sees_the_others_writes_and_no_neighbour_changes() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    for size in [0, 1, 1000, 3 * MIB + 1, 70 * MIB] {
        let whole = filled(&pool, size + 2, 1, &stream);
        peer.import(pool.export_ipc(&whole.view(1..=size as usize).unwrap(), &stream).unwrap());
        assert_eq!(peer.ask("values"), if size > 0 { "[1]" } else { "[]" });
        assert_eq!([peer.ask("fill 2"), peer.ask("close")], ["ok", "1"]);
        let bytes = whole.to_vec(&stream).unwrap();
        assert!(bytes == [&[1][..], &vec![2; size as usize], &[1]].concat(), "{size}");
    }
    let whole = filled(&pool, 1024, 1, &stream);
    for part in [0..1024, 0..1024, 512..1024] {
        peer.import(pool.export_ipc(&whole.view(part).unwrap(), &stream).unwrap());
    }
    assert_eq!(peer.ask("addresses"), "[0, 0, 512]");
}

fn a_block_of_moved_pages_arrives_whole() {
    let ((pool, stream), mut peer) = (start(|pool| pool.limit(128 * MIB)), Peer::start());
    let mut stripes = Vec::from_iter((0..16).map(|_| Some(filled(&pool, 8 * MIB, 1, &stream))));
    stripes.iter_mut().step_by(2).for_each(|stripe| *stripe = None);
    let pages = Vec::from_iter(0..60u8);
    let moved = pool.from_host(&pages.iter().flat_map(|&page| vec![page; MIB as usize]).collect::<Vec<_>>(), &stream);
    let moved = moved.unwrap().into_shared();
    assert!(pool.stats().pages_moved > 0);
    peer.import(pool.export_ipc(&moved, &stream).unwrap());
    assert_eq!([peer.ask("values"), peer.ask("fill 2")], [format!("{pages:?}"), "ok".into()]);
    assert_eq!(values(&moved, &stream), [2]);
    assert!(stripes.iter().flatten().all(|stripe| values(stripe, &stream) == [1]));
}

fn memory_is_not_reused_until_its_last_importer_closes_it() {
    let ((pool, stream), mut peers) = (start(|pool| pool), [Peer::start(), Peer::start()]);
    let buffer = filled(&pool, 40 * MIB, 7, &stream);
    let handle = pool.export_ipc(&buffer, &stream).unwrap();
    assert!(!buffer.free().unwrap());
    churn(&pool, &stream);
    peers.iter_mut().for_each(|peer| peer.import(handle));
    for peer in &mut peers {
        churn(&pool, &stream);
        assert_eq!((pool.stats().live_bytes, peer.ask("values")), (40 * MIB, "[7]".into()));
        peer.ask("close");
    }
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
}

fn memory_comes_back_unasked_when_its_importer_is_killed_though_a_fork_of_that_lives() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    peer.import(pool.export_ipc(&filled(&pool, 8 * MIB, 7, &stream), &stream).unwrap());
    assert_eq!(peer.ask("fork"), "true");
    assert_eq!((live_after_collecting(&pool), peer.ask("values")), (8 * MIB, "[7]".into()));
    peer.kill();
    wait_until(|| pool.stats().live_bytes == 0);
}

fn an_importer_that_is_slow_to_end_holds_up_no_other_memory() {
    let ((pool, stream), mut slow, mut other) = (start(|pool| pool), Peer::start(), Peer::start());
    for (peer, size) in [(&mut slow, MIB), (&mut other, 8 * MIB)] {
        peer.import(pool.export_ipc(&filled(&pool, size, 7, &stream), &stream).unwrap());
    }
    // It loses its socket, and lives on.
    assert_eq!([slow.ask("exec"), other.ask("close")], ["ok", "1"]);
    assert!(live_after_collecting(&pool) <= MIB);
    slow.kill();
    assert_eq!(live_after_collecting(&pool), 0);
}

fn a_request_that_would_fail_takes_what_an_importer_has_just_closed() {
    let ((pool, stream), mut peer) = (start(|pool| pool.limit(4 * MIB)), Peer::start());
    for _ in 0..50 {
        peer.import(pool.export_ipc(&filled(&pool, 4 * MIB, 7, &stream), &stream).unwrap());
        assert_fails(pool.allocate(4 * MIB, &stream), "out of memory");
        peer.ask("close");
    }
}

fn an_import_outlives_its_exporter() {
    let (pool, stream) = start(|pool| pool);
    for end in [Peer::exit, Peer::kill] {
        let mut peer = Peer::start();
        let [early, late] = [(); 2].map(|()| peer.export(40 * MIB));
        let import = pool.import_ipc::<u8>(early, &stream).unwrap();
        assert_eq!(peer.ask("fork"), "true");
        end(&mut peer);
        churn(&pool, &stream);
        assert_eq!(values(&import, &stream), [9]);
        assert_fails(pool.import_ipc::<u8>(late, &stream), "has ended");
        assert!(import.free().unwrap());
        assert_fails(pool.import_ipc::<u8>(late, &stream), "stale");
    }
}

fn an_export_keeps_its_pool_open() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    let handle = pool.export_ipc(&filled(&pool, 8 * MIB, 7, &stream), &stream).unwrap();
    drop((pool, stream));
    peer.import(handle);
    assert_eq!(peer.ask("values"), "[7]");
}

fn a_compaction_leaves_exported_handles_whole() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    drop(filled(&pool, 64 * MIB, 0, &stream));
    let buffer = filled(&pool, 4 * MIB, 1, &stream);
    let handle = pool.export_ipc(&buffer, &stream).unwrap();
    // SAFETY: neither process uses the memory meanwhile.
    let compact = || unsafe { pool.compact() }.unwrap();
    assert!(compact().skipped_bytes > 0);
    peer.import(handle);
    assert!(compact().skipped_bytes > 0);
    peer.ask("fill 2");
    assert_eq!(values(&buffer, &stream), [2]);
    peer.ask("close");
    assert_eq!(compact().held_bytes, 4 * MIB);
    peer.import(handle);
    peer.ask("fill 3");
    assert_eq!(values(&buffer, &stream), [3]);
}

fn a_handle_works_while_its_memory_lives_and_is_then_stale() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    let buffer = filled(&pool, MIB, 7, &stream);
    let [used, unused] = [(); 2].map(|()| pool.export_ipc(&buffer, &stream).unwrap());
    for _ in 0..2 {
        peer.import(used);
        peer.ask("close");
        ipc_collect();
    }
    drop(buffer);
    assert_eq!(live_after_collecting(&pool), MIB);
    assert_eq!([used, unused, unused].map(ipc_cancel), [false, true, false]);
    assert_eq!(pool.stats().live_bytes, 0);
    let _in_its_place = pool.export_ipc(&filled(&pool, MIB, 8, &stream), &stream).unwrap();
    assert!([used, unused].iter().all(|&handle| peer.try_import(handle).contains("stale")));
}

fn what_cannot_be_exported_or_imported_says_why() {
    let (pool, stream) = start(|pool| pool);
    let (builder, buffer) = (|| Pool::builder(pool.device()), filled(&pool, 1001, 7, &stream));
    for (other, cause) in [(builder().legacy_ipc(true), "chunks"), (builder().shareable(false), "`shareable` is off")] {
        let other = other.build().unwrap();
        assert_fails(other.export_ipc(&filled(&other, 1, 0, &stream), &stream), cause);
    }
    assert_fails(builder().build().unwrap().export_ipc(&buffer, &stream), "not in the pool's pages");

    let handle = pool.export_ipc(&buffer, &stream).unwrap();
    assert_fails(pool.import_ipc::<u32>(handle, &stream), "not elements of size 4");
    let only_reference = pool.export_ipc(&filled(&pool, 1001, 7, &stream), &stream).unwrap();
    assert_fails(pool.import_ipc::<u32>(only_reference, &stream), "not elements of size 4");
    ipc_collect();
    assert_eq!(values(&pool.import_ipc(only_reference, &stream).unwrap(), &stream), [7]);
    let import = pool.import_ipc::<u8>(handle, &stream).unwrap();
    assert_fails(pool.export_ipc(&import, &stream), "copy it");
    assert_fails(import.try_into_buffer().unwrap().resize(1, &stream), "cannot grow");

    let sim = ebbpool::sim::Sim::new(64 * MIB).device();
    let (simulated, on_sim) = (Pool::new(&sim).unwrap(), Stream::new(&sim).unwrap());
    assert_fails(simulated.import_ipc::<u8>(handle, &on_sim), "this pool is on sim");
    assert_fails(simulated.export_ipc(&filled(&simulated, 1, 0, &on_sim), &on_sim), "cannot export");

    let with_flipped = |index: usize| {
        let mut bytes = handle.to_bytes();
        bytes[index] ^= 4;
        IpcHandle::from_bytes(&bytes).and_then(|handle| pool.import_ipc::<u8>(handle, &stream))
    };
    for (index, cause) in
        [(0, "not an IPC handle"), (7, "another release"), (16, "stale"), (24, "not an"), (32, "stale")]
    {
        assert_fails(with_flipped(index), cause);
    }
    assert_fails(IpcHandle::from_bytes(b"ebbpool1"), "not an IPC handle");
    drop(buffer);
    assert_eq!(live_after_collecting(&pool), 0);
}

#[test]
fn a_device_that_cannot_export_allocates_all_the_same() {
    const FILE_DESCRIPTORS: &str = "103";
    child::with_library(Library::Standin(&[]), &[("STANDIN_LACKS_ATTRIBUTE", FILE_DESCRIPTORS)], || {
        let (pool, stream) = start(|pool| pool);
        assert_fails(pool.export_ipc(&filled(&pool, MIB, 7, &stream), &stream), "cannot export pages");
        assert_eq!(pool.stats().live_bytes, 0);
    });
}

#[test]
fn a_pools_peers_can_use_its_imports_present_and_future() {
    child::with_library(Library::Standin(&[]), &[("STANDIN_DEVICES", "3")], || {
        let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
        let (other, handle) = (Pool::new(pool.device()).unwrap(), peer.export(MIB));
        let _present = pool.import_ipc::<u8>(handle, &stream).unwrap();
        for (pool, gpu) in [(&pool, 1), (&other, 2)] {
            pool.share_with(&Device::cuda(gpu).unwrap()).unwrap();
        }
        assert_eq!(driver::granted_devices(), 0b011);
        let _future = other.import_ipc::<u8>(handle, &stream).unwrap();
        assert_eq!(driver::granted_devices(), 0b111);
    });
}

fn a_close_during_a_capture_is_put_off_to_its_end() {
    let (pool, stream) = start(|pool| pool);
    let handle = pool.export_ipc(&filled(&pool, MIB, 7, &stream), &stream).unwrap();
    let import = pool.import_ipc::<u8>(handle, &stream).unwrap();
    let capture = pool.device().announce_capture().unwrap();
    drop(import);
    assert_eq!(live_after_collecting(&pool), MIB);
    drop(capture);
    assert_eq!(live_after_collecting(&pool), 0);
}

fn threads_export_and_import_at_once() {
    let (pool, _) = start(|pool| pool);
    thread::scope(|scope| {
        for byte in 1..=4 {
            let (pool, stream) = (&pool, Stream::new(pool.device()).unwrap());
            scope.spawn(move || {
                for round in 0..100 {
                    let size = [100, 5000, 2 * MIB + 1][(round + byte as usize) % 3];
                    let handle = pool.export_ipc(&filled(pool, size, byte, &stream), &stream).unwrap();
                    assert_eq!(values(&pool.import_ipc(handle, &stream).unwrap(), &stream), [byte]);
                    (round % 7 == 0).then(|| pool.try_trim(0).unwrap());
                }
            });
        }
    });
    assert_eq!(live_after_collecting(&pool), 0);
    pool.check();
}

fn a_large_model_needs_few_descriptors() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    let model = Vec::from_iter((0..300).map(|_| pool.buffer::<u8>((10 << 30) / 300, &stream).unwrap().into_shared()));
    let (ours, theirs) = (open_files(), peer.ask("files").parse::<usize>().unwrap());
    limit_files(Some(32));
    peer.ask("limit 32");
    model.iter().for_each(|tensor| peer.import(pool.export_ipc(tensor, &stream).unwrap()));
    assert!(open_files() <= ours + 8 && peer.ask("files").parse::<usize>().unwrap() <= theirs + 8);
}

fn a_trainer_that_sends_every_step_holds_steady() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    let (mut random, mut files) = (1u64, Vec::new());
    let _model = pool.buffer::<u8>(2 << 30, &stream).unwrap();
    for _ in 0..200 {
        for _ in 0..4 {
            random = random * 48_271 % 0x7FFF_FFFF;
            let weights = pool.buffer::<u8>((16 * MIB + random % (112 * MIB)) as usize, &stream).unwrap();
            peer.import(pool.export_ipc(&weights.into_shared(), &stream).unwrap());
        }
        assert_eq!(peer.ask("close"), "4");
        ipc_collect();
        files.push((open_files(), peer.ask("files")));
    }
    let stats = pool.stats();
    assert!(stats.peak_held_bytes * 10 <= stats.peak_live_bytes * 11, "{stats:?}");
    assert!(files[1..].iter().all(|counts| *counts == files[1]), "{files:?}");
}

fn running_out_of_descriptors_is_an_error_that_passes() {
    let ((pool, stream), mut peer) = (start(|pool| pool.slack(0.0)), Peer::start());
    let buffer = filled(&pool, 40 * MIB, 7, &stream);
    limit_files(Some(0));
    assert_fails(pool.export_ipc(&buffer, &stream), "ulimit -n");
    limit_files(None);
    let handle = pool.export_ipc(&buffer, &stream).unwrap();
    drop(buffer);
    for (ours, theirs) in [(Some(0), None), (Some(1), None), (None, Some(0)), (None, Some(1)), (Some(2), Some(3))] {
        ipc_collect();
        limit_files(ours);
        peer.ask(&format!("limit {}", theirs.map_or(String::new(), |more: usize| more.to_string())));
        let answer = peer.try_import(handle);
        assert!(answer.contains(if ours == Some(2) { "ok" } else { "no file descriptors left" }), "{answer}");
    }
    assert_eq!(peer.ask("values"), "[7]");
}

fn a_forked_child_imports_and_exports_for_itself() {
    let (pool, stream) = start(|pool| pool);
    let buffer = filled(&pool, MIB, 7, &stream);
    let handle = pool.export_ipc(&buffer, &stream).unwrap();
    let import = pool.import_ipc::<u8>(handle, &stream).unwrap();
    // SAFETY: it takes no pointer.
    let user = unsafe { libc::getuid() };
    let import = child::forked(import, |inherited| {
        assert_fails(pool.export_ipc(&buffer, &stream), "fork");
        assert_fails(pool.import_ipc::<u8>(handle, &stream), "fork");
        let device = Device::host().unwrap();
        let (own, stream) = (Pool::new(&device).unwrap(), Stream::new(&device).unwrap());
        let exported = own.export_ipc(&filled(&own, MIB, 8, &stream), &stream).unwrap();
        drop(inherited);
        for (handle, byte) in [(handle, 7), (exported, 8)] {
            assert_eq!(values(&own.import_ipc(handle, &stream).unwrap(), &stream), [byte]);
        }
        // SAFETY: it takes no pointer. Only root can become another user.
        if unsafe { libc::setuid(65534) == 0 && libc::getuid() != user } {
            assert_fails(own.import_ipc::<u8>(handle, &stream), "another user");
        }
    });
    drop(buffer);
    assert_eq!((live_after_collecting(&pool), values(&import, &stream)), (MIB, vec![7]));
}

/// Runs `work` on a thread, and checks that it ends only after `release`.
fn assert_waits<T: Send>(work: impl FnOnce() -> T + Send, release: impl FnOnce()) -> T {
    let (done, is_done) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || done.send(work()).unwrap());
        let is_early = is_done.recv_timeout(Duration::from_millis(200)).is_ok();
        release();
        assert!(!is_early);
        is_done.recv().unwrap()
    })
}

fn an_import_waits_for_the_exporters_work_and_a_close_for_the_importers() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    let kernels = (!driver::is_standin()).then(|| Kernels::load(0).unwrap());
    // SAFETY: the stream outlives the gate.
    let close_gate = || kernels.as_ref().map(|kernels| unsafe { kernels.gate(stream.as_raw()) }.unwrap());
    let (buffer, _) = (filled(&pool, MIB, 7, &stream), peer.ask("files"));
    let gate = close_gate();
    driver::stall();
    let handle = pool.export_ipc(&buffer, &stream).unwrap();
    assert_waits(
        || peer.import(handle),
        || {
            drop(gate);
            stream.synchronize().unwrap();
        },
    );

    let import = pool.import_ipc::<u8>(handle, &stream).unwrap();
    let gate = close_gate();
    driver::is_standin().then(|| driver::hold(c"cuMemFree_v2"));
    assert_waits(|| drop(import), || gate.map_or_else(driver::let_go, drop));
}

fn an_import_gives_everything_back_to_the_driver() {
    let ((pool, stream), mut peer) = (start(|pool| pool), Peer::start());
    let (handle, before) = (peer.export(70 * MIB), driver::things());
    // The stand-in counts an import as memory, so each of these fails further in.
    for left in [0, 40 * MIB] {
        driver::take_memory_after(0, left);
        let handle = peer.export(70 * MIB);
        assert_fails(pool.import_ipc::<u8>(handle, &stream), "out of memory");
        assert_eq!((driver::return_memory(), driver::things()), (true, before));
    }
    drop(pool.import_ipc::<u8>(handle, &stream).unwrap());
    assert_eq!(driver::things(), before);
}
