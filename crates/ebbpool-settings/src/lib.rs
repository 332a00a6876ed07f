//! A pool's settings as text, for the C library and the command. An error names the argument or variable at fault.
//!
//! **This crate has no stable interface.** In Rust, use `ebbpool::PoolBuilder`.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bstr::ByteSlice;
use ebbpool::{Device, Pool, PoolBuilder, Release, Size, source};

const NAMES: [&str; 18] = [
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
    "control",
    "spill",
    "keep_host_memory",
    "track",
    "log",
    "history",
];

/// The variables that are no setting of a pool. One that ends in `_` stands for all that start so.
const OTHER_VARIABLES: [&str; 8] = [
    "EBBPOOL_CUDA_MALLOC",
    "EBBPOOL_GROUP",
    "EBBPOOL_LIBRARY",
    "EBBPOOL_PRELOAD_LIBRARY",
    "EBBPOOL_SITES",
    "EBBPOOL_SKIP",
    "EBBPOOL_RUN_",
    "EBBPOOL_TEST_",
];

/// One value of a setting: its name, its help text and its meaning.
pub type Choice<T> = (&'static str, &'static str, T);

/// The values of `release`. The first is the default.
pub const RELEASES: [Choice<Release>; 3] = [
    ("auto", "Keep what recent demand needed, and return the rest gradually", Release::Auto),
    ("never", "Only in a trim", Release::Never),
    ("immediate", "The moment that it is free", Release::Immediate),
];

type SetUpstream = fn(PoolBuilder, &Device) -> ebbpool::Result<PoolBuilder>;

/// The values of `upstream`. The first is the default. None of them implies a limit.
pub const UPSTREAMS: [Choice<SetUpstream>; 6] = [
    ("pages", "The device's pages, which can move", |pool, _| Ok(pool)),
    ("cuda", "Chunks from cuMemAlloc", |pool, device| Ok(pool.upstream(source::Cuda::new(device)?))),
    ("async", "Chunks from cudaMallocAsync", |pool, device| Ok(pool.upstream(source::Async::new(device)?))),
    ("managed", "Chunks of managed memory", |pool, device| Ok(pool.upstream(source::Managed::new(device)?))),
    ("pinned", "Chunks of pinned host memory", |pool, device| Ok(pool.upstream(source::Pinned::new(device)?))),
    ("system", "Chunks of system memory", |pool, device| Ok(pool.upstream(source::System::new(device)?))),
];

/// Why the settings give no pool.
#[derive(Debug)]
pub struct Error {
    /// What was refused.
    pub cause: ebbpool::Error,
    /// Lists the variables that are set, if `cause` may be due to them and does not say so.
    pub note: Option<String>,
}

impl Error {
    fn invalid(message: String) -> Self {
        Self { cause: ebbpool::Error::InvalidArgument(message), note: None }
    }
}

type Result<T> = std::result::Result<T, Error>;
type Parsed<T> = std::result::Result<T, String>;

/// Which device the settings mean.
#[derive(Clone, Copy)]
pub enum DeviceChoice {
    /// The GPU of this number.
    Fixed(u32),
    /// The calling thread's current one. Asking for it starts the driver, which a later fork could not use.
    Current,
}

impl DeviceChoice {
    /// The number of the GPU.
    #[inline]
    pub fn ordinal(self) -> u32 {
        match self {
            Self::Fixed(ordinal) => ordinal,
            Self::Current => Device::current_ordinal(),
        }
    }
}

/// Settings by name. A value is parsed when it is used. The default has none, and ignores the environment.
#[derive(Default)]
pub struct Settings {
    /// The last of a name counts. A value is bytes, as a file's name need not be UTF-8.
    arguments: Vec<(String, Vec<u8>)>,
    reads_variables: bool,
}

impl Settings {
    /// From strings such as `limit=4GiB`, and for the rest from variables such as `EBBPOOL_LIMIT`.
    pub fn with_variables(arguments: &[Vec<u8>]) -> Result<Self> {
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
        let arguments = arguments.iter().map(parse).collect::<Parsed<_>>().map_err(Error::invalid)?;
        Ok(Self { arguments, reads_variables: true })
    }

    /// Adds an argument.
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        debug_assert!(NAMES.contains(&name));
        self.arguments.push((name.into(), value.to_string().into()));
        self
    }

    /// The device that they name.
    pub fn device_choice(&self) -> Result<DeviceChoice> {
        let number = |text: &str| text.parse().map_err(|_| format!("{text:?} is not the number of a GPU, such as 0"));
        let on_host = || self.find("backend").is_some_and(|(_, backend)| backend.eq_ignore_ascii_case(b"host"));
        Ok(self
            .get("device", number)?
            .or_else(|| on_host().then_some(0))
            .map_or(DeviceChoice::Current, DeviceChoice::Fixed))
    }

    /// Opens the device of this `ordinal`, or else the one that they name. Gives its number too.
    pub fn open_device(&self, ordinal: Option<u32>) -> Result<(Device, u32)> {
        let open: [(_, fn(u32) -> _); 3] =
            [("auto", Device::auto), ("cuda", Device::cuda), ("host", |_| Device::host())];
        let open = self.get("backend", |text| choose(text, open))?.unwrap_or(Device::auto);
        let ordinal = ordinal.map_or_else(|| self.device_choice().map(DeviceChoice::ordinal), Ok)?;
        Ok((open(ordinal).map_err(|error| self.blame(error))?, ordinal))
    }

    /// The `limit`.
    pub fn limit(&self) -> Result<Option<Size>> {
        self.get("limit", size)
    }

    /// Whether they say if the pool has pages or chunks.
    pub fn names_backing(&self) -> bool {
        ["upstream", "legacy_ipc"].iter().any(|name| self.find(name).is_some())
    }

    /// Whether `track` is on.
    pub fn tracking(&self) -> Result<bool> {
        Ok(self.get("track", switch)?.unwrap_or(false))
    }

    /// Opens the log that `log` names, or else the temporary one that `history` asks for.
    pub fn open_log<T>(
        &self,
        named: impl Fn(&Path) -> io::Result<T>,
        unnamed: impl Fn() -> io::Result<T>,
    ) -> Result<Option<T>> {
        let named = |name: &[u8]| {
            let path = Path::new(OsStr::from_bytes(name));
            named(path).map_err(|error| format!("cannot write {path:?}: {error}"))
        };
        let unnamed = || {
            let folder = std::env::temp_dir();
            unnamed().map_err(|error| format!("cannot write in {}: {error}; set TMPDIR", folder.display()))
        };
        match (self.get("history", switch)?, self.get_bytes("log", named)?) {
            (Some(true), None) => self.get("history", |_| unnamed()),
            (_, log) => Ok(log),
        }
    }

    /// Builds the pool.
    pub fn build(&self, device: &Device) -> Result<Pool> {
        let mut builder = Pool::builder(device);
        builder = self.apply(builder, "limit", size, PoolBuilder::limit)?;
        builder = self.apply(builder, "soft_limit", size, PoolBuilder::soft_limit)?;
        builder = self.apply(builder, "slack", percent, PoolBuilder::slack)?;
        builder = self.apply(builder, "initial_size", size, PoolBuilder::initial_size)?;
        builder = self.apply(builder, "headroom", size, PoolBuilder::headroom)?;
        builder = self.apply(
            builder,
            "release",
            |text| choose(text, RELEASES.map(|(name, _, value)| (name, value))),
            PoolBuilder::release,
        )?;
        builder = self.apply(builder, "pressure", percent, PoolBuilder::pressure)?;
        builder = self.apply(builder, "legacy_ipc", switch, PoolBuilder::legacy_ipc)?;
        builder = self.apply(builder, "shareable", switch, PoolBuilder::shareable)?;
        builder = self.apply(builder, "control", switch, PoolBuilder::control)?;
        builder = self.apply(builder, "spill", size, PoolBuilder::spill)?;
        builder = self.apply(builder, "keep_host_memory", switch, PoolBuilder::keep_host_memory)?;
        let set_upstream = self.get("upstream", |text| choose(text, UPSTREAMS.map(|(name, _, set)| (name, set))))?;
        let builder = set_upstream.unwrap_or(UPSTREAMS[0].2)(builder, device);
        builder.and_then(PoolBuilder::build).map_err(|error| self.blame(error))
    }

    /// Adds the variables to an error of the pool's own, as the user may not know that they are set.
    fn blame(&self, cause: ebbpool::Error) -> Error {
        let found =
            NAMES.iter().filter_map(|name| self.find(name)).filter(|(origin, _)| origin.starts_with("EBBPOOL_"));
        let variables: Vec<_> = found.map(|(origin, value)| format!("{origin}={}", value.as_bstr())).collect();
        Error { cause, note: (!variables.is_empty()).then(|| format!("the environment has {}", variables.join(", "))) }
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
        parsed.transpose().map_err(Error::invalid)
    }

    /// Where the value comes from, and the value. An empty one is the default, so an argument can undo a variable.
    fn find(&self, name: &str) -> Option<(String, Vec<u8>)> {
        let variable = variable_of(name);
        let from_variable =
            || Some((variable.clone(), self.reads_variables.then(|| std::env::var_os(&variable))??.into_vec()));
        let (origin, value) =
            self.arguments.iter().rfind(|(other, _)| other == name).cloned().or_else(from_variable)?;
        let value = value.trim_with(char::is_whitespace).trim_with(|mark| matches!(mark, '"' | '\''));
        (!value.is_empty()).then(|| (origin, value.to_owned()))
    }
}

fn variable_of(name: &str) -> String {
    format!("EBBPOOL_{}", name.to_uppercase())
}

/// Warns of each unknown `EBBPOOL_*` variable, which may be misspelled. It is no error, as it may be a later release's.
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

/// A percentage, as a fraction. Only 0 needs no percent sign, because a bare 3 or 0.03 could each mean either.
pub fn percent(text: &str) -> std::result::Result<f64, String> {
    let number = match text.trim().strip_suffix('%') {
        Some(number) => number.trim().parse::<f64>().ok(),
        None => text.trim().parse().ok().filter(|&number| number == 0.0),
    };
    let share = number.filter(|number| number.is_finite() && *number >= 0.0).map(|number| number / 100.0);
    share.ok_or_else(|| format!("{text:?} is not a percentage, such as 3%"))
}

fn switch(text: &str) -> Parsed<bool> {
    let words = [("1", "0"), ("true", "false"), ("on", "off"), ("yes", "no")];
    choose(text, words.map(|(on, off)| [(on, true), (off, false)]).concat())
}

fn choose<T: Copy>(text: &str, choices: impl AsRef<[(&'static str, T)]>) -> Parsed<T> {
    let choices = choices.as_ref();
    let names = || choices.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
    let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    choice.map(|&(_, value)| value).ok_or_else(|| format!("{text:?} is not one of {}", names()))
}
