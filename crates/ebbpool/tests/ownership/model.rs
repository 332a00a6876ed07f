//! Random operations on buffers, over streams of every kind, against plain vectors.

use ebbpool::{Buffer, Error, Stream};

use crate::MIB;
use crate::rig::{Dice, Kind, Rig};

cases!(on [sim, host, cuda]: buffers_hold_what_vectors_do);

fn buffers_hold_what_vectors_do(rig: &Rig) {
    for seed in 0..if rig.simulator().is_some() { 24 } else { 4 } {
        run(rig, seed);
    }
}

fn run(rig: &Rig, seed: u64) {
    // A wait for the whole device hides a missing one, so some runs have no raw stream, and too few to overflow a list.
    let (count, kinds) = [(3, 3), (5, 4), (24, 3), (2, 1)][seed as usize % 4];
    let (pool, mut dice) = (rig.pool_within(4 * MIB), Dice(seed));
    let mut owners: Vec<_> = (0..count).map(|i| rig.stream_of(Kind::ALL[i % kinds])).collect();
    // SAFETY: the default streams always exist.
    let defaults = [0, 1, 2].map(|value| unsafe { Stream::raw(&rig.device, value) });
    let mut live: Vec<(Buffer<u8>, Vec<u8>)> = Vec::new();
    for step in 0..500 {
        let mut below = |bound: usize| dice.below(bound as u64) as usize;
        let index = below(count);
        if below(20) == 0 && Kind::ALL[index % kinds] != Kind::Attached {
            owners[index] = rig.stream_of(Kind::ALL[index % kinds]);
        }
        let s = if kinds == 4 && below(4) == 0 { &defaults[below(3)] } else { &*owners[index] };
        let len = 1 << below(22);
        let (len, byte) = (below(len), step as u8);
        if live.len() < 2 || live.len() < 8 && below(3) == 0 {
            match pool.zeroed(len, s) {
                Err(Error::OutOfMemory(_)) => drop(live.swap_remove(0)),
                made => live.push((made.unwrap(), vec![0; len])),
            }
            continue;
        }
        let (mut buffer, mut model) = live.swap_remove(below(live.len()));
        let start = below(model.len() + 1);
        let range = start..start + below(model.len() - start + 1);
        match below(16) {
            0..=3 => continue,
            4..=6 => {
                buffer.slice_mut(range.clone()).unwrap().fill(byte, s).unwrap();
                model[range].fill(byte);
            }
            7..=10 => {
                let (from, its_model) = &live[below(live.len())];
                let len = from.len().min(range.len());
                buffer.slice_mut(start..start + len).unwrap().copy_from(from.slice(..len).unwrap(), s).unwrap();
                model[start..start + len].copy_from_slice(&its_model[..len]);
            }
            11 => {
                let part = &mut model[start..range.end.min(start + 40)];
                part.fill_with(|| below(256) as u8);
                buffer.slice_mut(start..start + part.len()).unwrap().copy_from_host(part, s).unwrap();
            }
            12 => match buffer.resize(len, s) {
                Err(Error::OutOfMemory(_)) => {}
                resized => resized.map(|()| model.resize(len, 0)).unwrap(),
            },
            13 => {
                let shared = buffer.into_shared();
                assert!(shared.view(range.clone()).unwrap().to_vec(s).unwrap() == model[range], "{seed}: {step}");
                buffer = shared.try_into_buffer().unwrap();
            }
            14 => _ = pool.try_trim(0).unwrap(),
            _ => rig.simulator().map_or((), |_| pool.check()),
        }
        live.push((buffer, model));
        assert_eq!(pool.stats().live_bytes, live.iter().map(|(_, model)| model.len() as u64).sum(), "{seed}: {step}");
    }
    for (buffer, model) in live {
        assert!(buffer.to_vec(&owners[0]).unwrap() == model, "{seed}");
    }
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0, "{seed}");
}
