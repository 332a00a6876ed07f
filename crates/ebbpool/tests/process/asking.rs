//! A pool that is about to fail, and the other pools on its GPU. The stand-in's has 1,024 MiB.

use std::env;

use ebbpool::{Error, Pool};

use crate::peer::Peer;
use crate::program::{self, become_one_if_started_so, carry_out, sockets_of};
use crate::{MIB, gpu};

cases!(on [standin]:
    an_idle_pool_gives_its_free_memory_at_the_first_try_whatever_number_it_has_for_the_gpu,
    a_pool_keeps_what_it_is_set_to_keep_and_what_is_on_another_gpu,
    a_busy_pool_keeps_what_it_has_just_needed,
    a_suspended_pool_gives_its_free_memory_and_asks_for_room_to_resume,
    memory_that_queued_work_may_use_stays_until_that_is_over,
    nobody_is_asked_where_that_cannot_help_or_control_is_off,
    two_pools_that_ask_each_other_both_get_an_answer,
    a_stopped_process_is_asked_once_and_keeps_nobody_from_the_others,
    an_initial_size_and_a_capture_get_the_memory_of_a_pool_in_the_same_process,
);

/// The file that is the GPU of this name. It goes with the stand-in's folder.
fn gpu_file(name: &str) -> String {
    format!("{}/{name}", env::var("LD_LIBRARY_PATH").unwrap())
}

#[track_caller]
fn start(orders: &str) -> Peer {
    become_one_if_started_so();
    program::start(&[("STANDIN_GPU", &gpu_file("shared"))], orders)
}

#[track_caller]
fn assert_lacks_memory(answer: String) {
    assert!(answer.starts_with("out of memory"), "{answer}");
}

fn an_idle_pool_gives_its_free_memory_at_the_first_try_whatever_number_it_has_for_the_gpu() {
    let mut idle = start("open, keep 4, use 700");
    let shared = gpu_file("shared");
    let variables = [("STANDIN_GPU", &*shared), ("STANDIN_DEVICES", "2"), ("ORDINAL", "1")];
    let mut second = program::start(&variables, "open, use 700");
    assert_eq!([second.ask("failures"), idle.ask("held"), idle.ask("intact")], ["0", "4", "ok"]);
    carry_out(&mut idle, "use 700");
}

fn a_pool_keeps_what_it_is_set_to_keep_and_what_is_on_another_gpu() {
    let mut keepers = ["never, use 200", "off, use 200", "open 200, use 200"].map(start);
    let mut elsewhere = program::start(&[("STANDIN_GPU", &gpu_file("other"))], "open, use 200");
    let mut strangers =
        program::start(&[("STANDIN_GPU", &gpu_file("shared")), ("EBBPOOL_GROUP", &gpu_file(""))], "open, use 200");
    assert_lacks_memory(start("open").ask("use 300"));
    for pool in keepers.iter_mut().chain([&mut elsewhere, &mut strangers]) {
        assert_eq!(pool.ask("held"), "200");
    }
}

fn a_busy_pool_keeps_what_it_has_just_needed() {
    let (mut busy, mut second) = (start("open, repeat 700"), start("open"));
    (0..5).for_each(|_| assert_lacks_memory(second.ask("use 700")));
    assert_eq!([busy.ask("held"), busy.ask("failures")], ["700", "0"]);
}

fn a_suspended_pool_gives_its_free_memory_and_asks_for_room_to_resume() {
    let mut second = start("open");
    let mut sleeper = start("open, keep 100, suspend, use 80");
    carry_out(&mut second, "use 1000");
    carry_out(&mut sleeper, "resume, intact");
    assert_eq!(second.ask("held"), "0");
}

fn memory_that_queued_work_may_use_stays_until_that_is_over() {
    let (mut first, mut second) = (start("open, use 700, stall"), start("open"));
    assert_lacks_memory(second.ask("use 700"));
    assert_eq!(first.ask("held"), "700");
    carry_out(&mut first, "synchronize");
    carry_out(&mut second, "use 700");
}

fn nobody_is_asked_where_that_cannot_help_or_control_is_off() {
    let mut idle = start("open, use 700");
    assert_lacks_memory(start("off").ask("use 700"));
    assert_lacks_memory(start("open").ask("use 1026"));
    let mut limited = start("open");
    crate::control::set_limit(&limited, Some(100)).unwrap();
    assert_lacks_memory(limited.ask("use 102"));
    assert_eq!(idle.ask("held"), "700");
}

fn two_pools_that_ask_each_other_both_get_an_answer() {
    let mut both = ["open, keep 2, use 400"; 2].map(start);
    both.iter_mut().for_each(|program| program.tell("take 700"));
    let mut answers = both.each_mut().map(Peer::answer);
    answers.sort();
    // Each may take a part of what comes free, and so both may fail.
    assert!(answers[0] == "ok" || answers[0].starts_with("out of memory"), "{}", answers[0]);
    assert_lacks_memory(answers[1].clone());
    assert_eq!(both.each_mut().map(|program| program.ask("intact")), ["ok"; 2]);
    // A request that was not answered in time would still be connected.
    crate::wait_until(|| both.iter().all(|program| sockets_of(program.pid()).len() == 1));
}

fn a_stopped_process_is_asked_once_and_keeps_nobody_from_the_others() {
    let (mut stopped, mut second) = (start("open, use 400"), start("open"));
    program::stop(&stopped);
    assert_lacks_memory(second.ask("use 700"));
    (0..3).for_each(|_| assert_lacks_memory(second.ask("use 700")));
    assert_eq!(sockets_of(stopped.pid()).len(), 2, "its listener, and one request");
    let _idle = start("open, use 400");
    carry_out(&mut second, "use 500");
    program::resume(&stopped);
    crate::wait_until(|| stopped.ask("held") == "0");
}

fn an_initial_size_and_a_capture_get_the_memory_of_a_pool_in_the_same_process() {
    // SAFETY: no other thread is running, and the driver is not loaded yet.
    unsafe { env::set_var("STANDIN_GPU", gpu_file("shared")) };
    let (device, stream) = gpu();
    let (idle, second) = (Pool::new(&device).unwrap(), Pool::new(&device).unwrap());
    let fill = || idle.free(idle.allocate(700 * MIB, &stream).unwrap(), &stream).unwrap();
    fill();
    let with_initial_size = Pool::builder(&device).initial_size(700 * MIB).build().unwrap();
    assert!(matches!(idle.allocate(700 * MIB, &stream), Err(Error::OutOfMemory(_))));
    drop(with_initial_size);
    fill();
    let _announcement = device.announce_capture().unwrap();
    let _block =
        second.graph_pool().and_then(|graphs| ebbpool::Resource::allocate(&graphs, 700 * MIB, &stream)).unwrap();
    assert_eq!(idle.stats().held_bytes, 0);
}
