//! A pool's settings as text, from arguments and from `EBBPOOL_*` variables. An error names the one at fault.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bstr::ByteSlice;
use ebbpool::{Device, Pool, PoolBuilder, Release, Size, source};

use crate::choice::Choice;
use crate::log::PoolLog;
use crate::status::{Failure, Result};

const NAMES: [&str; 15] = [
    "backend",
    "device",
    "limit",
    "soft_limit",
    "slack",
    "initial_size",
    "headroom",
    "release",
    "pressure",
    "upstream",
    "legacy_ipc",
    "shareable",
    "track",
    "log",
    "history",
];

/// The variables that are no setting of a pool. One that ends in `_` stands for all that start so.
const OTHER_VARIABLES: [&str; 4] = ["EBBPOOL_LIBRARY", "EBBPOOL_SKIP", "EBBPOOL_RUN_", "EBBPOOL_TEST_"];

type Parsed<T> = std::result::Result<T, String>;

/// The arguments, each as its name and its value. A file's name need not be UTF-8.
pub struct Settings(Vec<(String, Vec<u8>)>);

impl Settings {
    /// From strings such as `limit=4GiB`.
    pub fn new(arguments: &[Vec<u8>]) -> Result<Self> {
        // No `Once`, which the child of a fork could find running for ever.
        static CHECKED: AtomicBool = AtomicBool::new(false);
        if !CHECKED.load(Relaxed) && !CHECKED.swap(true, Relaxed) {
            name_unknown_variables();
        }
        let parse = |argument: &Vec<u8>| {
            let malformed = || format!("{:?} is not name=value", argument.as_bstr());
            let (name, value) = argument.split_once_str("=").ok_or_else(malformed)?;
            let name = name.to_str_lossy().trim().to_lowercase().replace('-', "_");
            if !NAMES.contains(&&*name) {
                return Err(format!("there is no setting {name:?}: the settings are {}", NAMES.join(", ")));
            }
            Ok((name, value.to_owned()))
        };
        arguments.iter().map(parse).collect::<Parsed<_>>().map(Self).map_err(Failure::invalid)
    }

    pub fn choice(&self) -> Result<Choice> {
        let number = |text: &str| text.parse().map_err(|_| format!("{text:?} is not the number of a GPU, such as 0"));
        let on_host = || self.find("backend").is_some_and(|(_, backend)| backend.eq_ignore_ascii_case(b"host"));
        Ok(self.get("device", number)?.or_else(|| on_host().then_some(0)).map_or(Choice::OfTheThread, Choice::Fixed))
    }

    /// The device, and its number.
    pub fn device(&self, ordinal: Option<u32>) -> Result<(Device, u32)> {
        let open: [(_, fn(u32) -> _); 3] =
            [("auto", Device::auto), ("cuda", Device::cuda), ("host", |_| Device::host())];
        let open = self.get("backend", |text| choose(text, &open))?.unwrap_or(Device::auto);
        let ordinal = ordinal.map_or_else(|| self.choice().map(Choice::ordinal), Ok)?;
        Ok((open(ordinal).map_err(|error| self.blame(error))?, ordinal))
    }

    pub fn limit(&self) -> Result<Option<Size>> {
        self.get("limit", size)
    }

    /// Whether they say if the pool has pages or chunks.
    pub fn choose_backing(&self) -> bool {
        ["upstream", "legacy_ipc"].iter().any(|name| self.find(name).is_some())
    }

    pub fn tracking(&self) -> Result<bool> {
        Ok(self.get("track", switch)?.unwrap_or(false))
    }

    /// Opens the log of a pool on the GPU of this number.
    pub fn log(&self, device: u64) -> Result<Option<Arc<PoolLog>>> {
        let named = |name: &[u8]| {
            let path = Path::new(OsStr::from_bytes(name));
            PoolLog::open(path, device).map_err(|error| format!("cannot write {path:?}: {error}"))
        };
        let unnamed = || {
            let folder = std::env::temp_dir();
            PoolLog::unnamed().map_err(|error| format!("cannot write in {}: {error}; set TMPDIR", folder.display()))
        };
        match (self.get("history", switch)?, self.get_bytes("log", named)?) {
            (Some(true), None) => self.get("history", |_| unnamed()),
            (_, log) => Ok(log),
        }
    }

    pub fn pool(&self, device: &Device) -> Result<Pool> {
        let releases = [("auto", Release::Auto), ("never", Release::Never), ("immediate", Release::Immediate)];
        let mut builder = Pool::builder(device);
        builder = self.apply(builder, "limit", size, PoolBuilder::limit)?;
        builder = self.apply(builder, "soft_limit", size, PoolBuilder::soft_limit)?;
        builder = self.apply(builder, "slack", percent, PoolBuilder::slack)?;
        builder = self.apply(builder, "initial_size", size, PoolBuilder::initial_size)?;
        builder = self.apply(builder, "headroom", size, PoolBuilder::headroom)?;
        builder = self.apply(builder, "release", |text| choose(text, &releases), PoolBuilder::release)?;
        builder = self.apply(builder, "pressure", percent, PoolBuilder::pressure)?;
        builder = self.apply(builder, "legacy_ipc", switch, PoolBuilder::legacy_ipc)?;
        builder = self.apply(builder, "shareable", switch, PoolBuilder::shareable)?;
        let upstreams = ["pages", "cuda", "async", "managed", "pinned", "system"].map(|name| (name, name));
        let blame = |error| self.blame(error);
        builder = match self.get("upstream", |text| choose(text, &upstreams))? {
            Some("cuda") => builder.upstream(source::Cuda::new(device).map_err(blame)?),
            Some("async") => builder.upstream(source::Async::new(device).map_err(blame)?),
            Some("managed") => builder.upstream(source::Managed::new(device).map_err(blame)?),
            Some("pinned") => builder.upstream(source::Pinned::new(device).map_err(blame)?),
            Some("system") => builder.upstream(source::System::new(device).map_err(blame)?),
            _ => builder,
        };
        builder.build().map_err(blame)
    }

    /// Values that are each well formed may still be refused, and the user may not know that a variable is set.
    fn blame(&self, error: ebbpool::Error) -> Failure {
        let found =
            NAMES.iter().filter_map(|name| self.find(name)).filter(|(origin, _)| origin.starts_with("EBBPOOL_"));
        let variables: Vec<_> = found.map(|(origin, value)| format!("{origin}={}", value.as_bstr())).collect();
        match Failure::from(error) {
            failure if variables.is_empty() => failure,
            failure => failure.with_note(&format!("the environment has {}", variables.join(", "))),
        }
    }

    fn apply<T>(
        &self,
        builder: PoolBuilder,
        name: &str,
        parse: impl Fn(&str) -> Parsed<T>,
        set: impl Fn(PoolBuilder, T) -> PoolBuilder,
    ) -> Result<PoolBuilder> {
        Ok(self.get(name, parse)?.into_iter().fold(builder, set))
    }

    fn get<T>(&self, name: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Option<T>> {
        self.get_bytes(name, |value| parse(&value.to_str_lossy()))
    }

    fn get_bytes<T>(&self, name: &str, parse: impl Fn(&[u8]) -> Parsed<T>) -> Result<Option<T>> {
        let parsed = self.find(name).map(|(origin, value)| parse(&value).map_err(|why| format!("{origin}: {why}")));
        parsed.transpose().map_err(Failure::invalid)
    }

    /// Where the value comes from, and the value. An empty one is the default, so an argument can undo a variable.
    fn find(&self, name: &str) -> Option<(String, Vec<u8>)> {
        let variable = variable_of(name);
        let from_variable = || std::env::var_os(&variable).map(|value| (variable.clone(), value.into_vec()));
        let (origin, value) = self.0.iter().rfind(|(other, _)| other == name).cloned().or_else(from_variable)?;
        let value = value.trim_with(char::is_whitespace).trim_with(|mark| matches!(mark, '"' | '\''));
        (!value.is_empty()).then(|| (origin, value.to_owned()))
    }
}

fn variable_of(name: &str) -> String {
    format!("EBBPOOL_{}", name.to_uppercase())
}

/// A misspelled one would do nothing, in silence. It is no error, as it may be a later release's.
fn name_unknown_variables() {
    let (families, others): (Vec<_>, Vec<_>) = OTHER_VARIABLES.iter().partition(|name| name.ends_with('_'));
    let known: Vec<_> =
        NAMES.map(variable_of).into_iter().chain(others.into_iter().map(|name: &str| name.into())).collect();
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy().into_owned();
        let upper = name.to_uppercase();
        if upper.starts_with("EBBPOOL_")
            && !known.contains(&name)
            && !families.iter().any(|start| name.starts_with(start))
        {
            let likeness = |other: &&String| (1e6 * strsim::jaro_winkler(&upper[8..], &other[8..])) as u32;
            let nearest = known.iter().max_by_key(likeness).expect("there are settings");
            let _ = writeln!(
                io::stderr(),
                "ebbpool: the variable {name:?} is unknown, and is ignored. The nearest is {nearest}"
            );
        }
    }
}

fn size(text: &str) -> Parsed<Size> {
    text.parse().map_err(|error: ebbpool::Error| error.to_string())
}

fn percent(text: &str) -> Parsed<f64> {
    let number = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let share = number.filter(|number| number.is_finite() && *number >= 0.0).map(|number| number / 100.0);
    share.ok_or_else(|| format!("{text:?} is not a percentage, such as 3%"))
}

fn switch(text: &str) -> Parsed<bool> {
    let words = [("1", "0"), ("true", "false"), ("on", "off"), ("yes", "no")];
    choose(text, &words.map(|(on, off)| [(on, true), (off, false)]).concat())
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let names = || choices.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
    let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    choice.map(|&(_, value)| value).ok_or_else(|| format!("{text:?} is not one of {}", names()))
}
