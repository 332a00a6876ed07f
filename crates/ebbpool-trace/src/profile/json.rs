//! Streams the events out of Chrome's trace format: a list of them, alone or under the key `traceEvents`.
//!
//! The parser keeps one string at a time, and one byte for each level of nesting. A limit on the bytes between two events
//! bounds both.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, ErrorKind, Read};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::Error;
use crate::limits::{EVENT_BYTES, NAME_BYTES};

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event")]
pub(super) struct Event {
    pub name: Text,
    pub cat: Scalar,
    pub pid: Scalar,
    pub tid: Scalar,
    pub ts: Scalar,
    pub dur: Scalar,
    pub args: Option<Args>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event's args")]
pub(super) struct Args {
    #[serde(rename = "Bytes")]
    pub bytes: Scalar,
    #[serde(rename = "Addr")]
    pub address: Scalar,
    #[serde(rename = "Device Type")]
    pub device_type: Scalar,
    #[serde(rename = "Device Id")]
    pub device: Scalar,
    #[serde(rename = "Total Allocated")]
    pub allocated: Scalar,
    #[serde(rename = "Total Reserved")]
    pub reserved: Scalar,
}

/// A string that need not be UTF-8, as a kernel's name sometimes is not. Only its start is kept.
#[derive(Default)]
pub(super) struct Text(pub Vec<u8>);

/// Writers differ in whether they quote a number, and other tools' events put anything under the same keys.
#[derive(Clone, Default, PartialEq)]
pub(super) enum Scalar {
    #[default]
    Absent,
    Whole(i128),
    Fraction(f64),
    Text(Box<str>),
    Other,
}

impl Scalar {
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Whole(number) => Some(number as f64),
            Self::Fraction(number) => Some(number),
            _ => None,
        }
    }
}

/// How the list of events ended.
#[derive(PartialEq, Eq)]
pub(super) enum Ending {
    Whole,
    /// The file stops in this line.
    Cut(u64),
    /// There is none.
    NoEvents,
}

/// Gives each event to `take`, whose error is reported with its index.
pub(super) fn read(input: impl Read, take: impl FnMut(Event) -> Result<(), String>) -> Result<Ending, Error> {
    let since_event = Cell::new(0);
    let mut parser = serde_json::Deserializer::from_reader(BufReader::new(Paced { input, since_event: &since_event }));
    let mut events = Events { take, since_event: &since_event, is_found: false, refusal: None };
    let outcome = (&mut events).deserialize(&mut parser).and_then(|()| parser.end());
    if let Some(cause) = events.refusal {
        return Err(Error::Profile(cause));
    }
    match outcome {
        Ok(()) => Ok(if events.is_found { Ending::Whole } else { Ending::NoEvents }),
        Err(error) if error.is_eof() => Ok(Ending::Cut(error.line() as u64)),
        Err(error) if error.is_io() => Err(io::Error::from(error).into()),
        Err(error) => {
            let (text, place) = (error.to_string(), format!(" at line {} column", error.line()));
            let cause: String = text.rsplit_once(&place).map_or(&*text, |(cause, _)| cause).chars().take(200).collect();
            let kind = if error.is_syntax() { "it is not valid JSON: " } else { "" };
            Err(Error::Line {
                line: error.line() as u64,
                cause: format!("{kind}{cause}, at column {}", error.column()),
            })
        }
    }
}

struct Paced<'a, R> {
    input: R,
    since_event: &'a Cell<usize>,
}

impl<R: Read> Read for Paced<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.since_event.get() > EVENT_BYTES {
            let message = format!("no event of a profiler trace ends within the limit of {} MiB", EVENT_BYTES >> 20);
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        self.input.read(buffer).inspect(|count| self.since_event.set(self.since_event.get() + count))
    }
}

struct Events<'a, F> {
    take: F,
    since_event: &'a Cell<usize>,
    is_found: bool,
    refusal: Option<String>,
}

impl<'de, F: FnMut(Event) -> Result<(), String>> DeserializeSeed<'de> for &mut Events<'_, F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de, F: FnMut(Event) -> Result<(), String>> Visitor<'de> for &mut Events<'_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(Text(key)) = map.next_key()? {
            match &key[..] {
                b"traceEvents" => map.next_value_seed(&mut *self)?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        self.is_found = true;
        for index in 0_u64.. {
            let Some(event) = list.next_element()? else { break };
            self.since_event.set(0);
            if let Err(cause) = (self.take)(event) {
                return Err(de::Error::custom(self.refusal.insert(format!("traceEvents[{index}]: {cause}"))));
            }
        }
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_bytes(Self::default())
    }
}

impl Visitor<'_> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_bytes<E>(self, text: &[u8]) -> Result<Self, E> {
        Ok(Self(text[..text.len().min(NAME_BYTES + 1)].into()))
    }
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_any(Self::Absent)
    }
}

impl<'de> Visitor<'de> for Scalar {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self::Whole(number.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self, E> {
        Ok(Self::Whole(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self, E> {
        // Past 2^53, the writer may have dropped digits.
        let is_whole = number.fract() == 0.0 && number.abs() < (1_u64 << f64::MANTISSA_DIGITS) as f64;
        Ok(if is_whole { Self::Whole(number as i128) } else { Self::Fraction(number) })
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        match text.trim().parse::<f64>() {
            Ok(number) if number.is_finite() => {
                text.trim().parse().map(Self::Whole).or_else(|_| self.visit_f64(number))
            }
            _ if text.len() > NAME_BYTES => Ok(Self::Other),
            _ => Ok(Self::Text(text.into())),
        }
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self::Absent)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(Self::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| Self::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(map).map(|_| Self::Other)
    }
}
