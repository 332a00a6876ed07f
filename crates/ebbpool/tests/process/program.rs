//! A second process with one pool, which allocates and frees as a case tells it to. Sizes are in MiB.

use std::{env, thread};

use ebbpool::internal::{PoolStatus, list_pools};
use ebbpool::{Device, Pool, Release, Result, Stream};

use crate::peer::{self, Peer};
use crate::{MIB, child, driver};

/// A case calls this first, as its programs never come back from it.
pub fn become_one_if_started_so() {
    if !peer::is_peer() {
        return;
    }
    let ordinal = env::var("ORDINAL").map_or(0, |number| number.parse().unwrap());
    let device = if child::is_on_host() { Device::host() } else { Device::cuda(ordinal) }.unwrap();
    let (stream, mut pool, mut live) = (Stream::new(&device).unwrap(), None, Vec::new());
    peer::take_orders(|socket, order, argument| {
        let size = argument.parse::<u64>().unwrap_or_default() * MIB;
        let builder = Pool::builder(&device);
        match (order, &pool) {
            ("open", _) => pool = Some(builder.initial_size(size).build()?),
            ("never", _) => pool = Some(builder.release(Release::Never).build()?),
            ("off", _) => pool = Some(builder.control(false).build()?),
            ("close", _) => pool = None,
            ("keep", Some(pool)) => live.push(peer::filled(pool, size, 7, &stream)),
            ("take", Some(pool)) => _ = pool.allocate(size, &stream)?,
            ("use", Some(pool)) => use_once(pool, size, &stream)?,
            ("repeat", Some(pool)) => {
                let (pool, stream) = (pool.clone(), stream.clone());
                use_once(&pool, size, &stream)?;
                thread::spawn(move || while use_once(&pool, size, &stream).is_ok() {});
            }
            // SAFETY: no other thread uses the pool.
            ("suspend", Some(pool)) => _ = unsafe { pool.suspend() }?,
            // SAFETY: as above.
            ("resume", Some(pool)) => _ = unsafe { pool.resume() }?,
            ("held", Some(pool)) => return Ok((pool.stats().held_bytes / MIB).to_string()),
            ("failures", Some(pool)) => return Ok(pool.stats().failed_allocations.to_string()),
            ("intact", Some(pool)) => {
                pool.check();
                assert!(live.iter().all(|buffer| peer::values(buffer, &stream) == [7]));
            }
            ("files", _) => return Ok(peer::open_files().to_string()),
            ("stall", _) => driver::stall(),
            ("synchronize", _) => stream.synchronize()?,
            ("fork", _) => assert!(peer::fork_and_linger(socket, || ())),
            _ => panic!("{order}"),
        }
        Ok("ok".into())
    })
}

fn use_once(pool: &Pool, size: u64, stream: &Stream) -> Result<()> {
    Ok(pool.free(pool.allocate(size, stream)?, stream)?)
}

/// One that has carried out `orders`, which have commas between them.
#[track_caller]
pub fn start(variables: &[(&str, &str)], orders: &str) -> Peer {
    let mut program = Peer::start_with(variables);
    carry_out(&mut program, orders);
    program
}

#[track_caller]
pub fn carry_out(program: &mut Peer, orders: &str) {
    for order in orders.split(", ") {
        assert_eq!(program.ask(order), "ok", "{order}");
    }
}

/// It has stopped on the return.
pub fn stop(program: &Peer) {
    // SAFETY: the process is our child, and the status is optional.
    unsafe {
        libc::kill(program.pid() as _, libc::SIGSTOP);
        libc::waitpid(program.pid() as _, std::ptr::null_mut(), libc::WUNTRACED);
    }
}

pub fn resume(program: &Peer) {
    // SAFETY: the process is our child.
    unsafe { libc::kill(program.pid() as _, libc::SIGCONT) };
}

/// Every pool that the case can see, with its process.
pub fn listed() -> Vec<(u32, PoolStatus)> {
    let answers = list_pools().unwrap().into_iter();
    answers.flat_map(|answer| answer.pools.unwrap().into_iter().map(move |pool| (answer.pid, pool))).collect()
}

/// The names of the sockets on which `pid` takes requests, once for the listener and once for each connection.
pub fn sockets_of(pid: u32) -> Vec<String> {
    let table = String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap()).into_owned();
    let names = table.lines().filter_map(|row| Some(row.split_once(" @")?.1.to_owned()));
    names.filter(|name| name.starts_with("ebbpool-control-") && name.contains(&format!("-{pid}-"))).collect()
}
