//! Traces of PyTorch's profiler, made with `profile_memory=True`.
//!
//! The file is in no order of time. So it streams past, the GPUs' memory events and the operators are kept in a few bytes
//! each, and they are sorted afterwards.

mod heap;
mod json;
mod operators;

use self::heap::{Memory, Verb};
use self::json::{Args, Ending, Event, Scalar};
use self::operators::Operators;
use crate::devices::Devices;
use crate::limits::PROFILE_MEMORY_EVENTS;
use crate::source::{Cut, Source};
use crate::{DeviceChoice, Error, ReadOptions, Trace, foreign};

/// Its `Device Type`.
const CUDA: u64 = 1;

pub(crate) fn read(source: Source<'_>, cut: &Cut, options: &ReadOptions) -> Result<Trace, Error> {
    let (start, source) = crate::source::peek(source, foreign::START_BYTES)?;
    let mut reader = Reader::new(options.device);
    let mut operators = options.details.then(Operators::default);
    let ending = json::read(source, |event| match &event.name.0[..] {
        b"[memory]" | b"[OutOfMemory]" => reader.memory(&event),
        _ => {
            operators.iter_mut().for_each(|operators| operators.consider(&event));
            Ok(())
        }
    });
    if reader.count == 0 {
        foreign::refuse(&start[..])?;
        return Err(reader.nothing_found(&ending?));
    }
    let ending = ending?;

    reader.devices.parts_mut().for_each(|events| events.sort_by(|a, b| a.time_us.total_cmp(&b.time_us)));
    let follow = |events: &Vec<_>, operators| heap::follow(events, operators).map_err(Error::Profile);
    let (events, picked) = reader.devices.pick(|events| Ok(follow(events, None)?.figures))?;
    let mut trace = picked.note_in(follow(&events, operators)?);
    if let Ending::Cut(line) = ending {
        (trace.figures.cut_off_line, trace.figures.compression_cut) = (Some(line), cut.get());
        trace.figures.incomplete = true;
    }
    Ok(trace)
}

struct Reader {
    devices: Devices<Vec<Memory>>,
    /// Of the GPUs' memory events.
    count: usize,
    has_others: bool,
}

impl Reader {
    fn new(choice: DeviceChoice) -> Self {
        Self { devices: Devices::new(choice), count: 0, has_others: false }
    }

    fn memory(&mut self, event: &Event) -> Result<(), String> {
        let Args { bytes, address, device_type, device, allocated, reserved } =
            event.args.as_ref().ok_or("a memory event has no \"args\"")?;
        if whole("Device Type", device_type)?.ok_or("a memory event has no \"Device Type\"")? != CUDA {
            self.has_others = true;
            return Ok(());
        }
        self.count += 1;
        if self.count > PROFILE_MEMORY_EVENTS {
            return Err(format!("more than the limit of {PROFILE_MEMORY_EVENTS} memory events"));
        }
        let Some(events) = self.devices.part(whole("Device Id", device)?.unwrap_or(0))? else { return Ok(()) };
        let (verb, size) = match *bytes {
            Scalar::Whole(size) if event.name.0 == b"[OutOfMemory]" => (Verb::Fail, size),
            Scalar::Whole(size @ ..0) => (Verb::Free, size.saturating_neg()),
            Scalar::Whole(size) => (Verb::Allocate, size),
            _ => return Err("a memory event has no whole number as its \"Bytes\"".into()),
        };
        let memory = Memory {
            verb,
            time_us: event.ts.number().ok_or("a memory event has no number as its \"ts\"")?,
            thread: operators::thread(event),
            size: whole("Bytes", &Scalar::Whole(size))?.unwrap_or(0),
            address: whole("Addr", address)?.unwrap_or(0),
            // Some versions write -1 for a total that they do not know.
            allocated: whole("", allocated).ok().flatten(),
            reserved: whole("", reserved).ok().flatten(),
        };
        events.extend((memory.size > 0).then_some(memory));
        Ok(())
    }

    fn nothing_found(&self, ending: &Ending) -> Error {
        Error::NotALog(match ending {
            Ending::NoEvents => "it is JSON with no \"traceEvents\"; if it is a snapshot, save it with pickle".into(),
            Ending::Cut(line) => format!("it is JSON that is cut off in line {line}, before any memory event of a GPU"),
            Ending::Whole if self.has_others => "it is a profiler trace with no memory events of a CUDA device".into(),
            Ending::Whole => "it is a trace with no memory events; give PyTorch's profiler profile_memory=True".into(),
        })
    }
}

fn whole(key: &str, value: &Scalar) -> Result<Option<u64>, String> {
    match *value {
        Scalar::Absent => Ok(None),
        Scalar::Whole(number @ 0..=0xFFFF_FFFF_FFFF_FFFF) => Ok(Some(number as u64)),
        _ => Err(format!("a memory event's {key:?} is not a whole number from 0 to 2^64 - 1")),
    }
}
