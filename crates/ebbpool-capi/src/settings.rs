//! A pool's settings as text, from arguments and from `EBBPOOL_*` variables. An error names the one at fault.

use std::sync::Arc;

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

type Parsed<T> = std::result::Result<T, String>;

/// The arguments, each as its name and its value.
pub struct Settings(Vec<(String, String)>);

impl Settings {
    /// From strings such as `limit=4GiB`.
    pub fn new(arguments: &[String]) -> Result<Self> {
        let parse = |argument: &String| {
            let (name, value) = argument.split_once('=').ok_or_else(|| format!("{argument:?} is not name=value"))?;
            let name = name.trim().to_lowercase().replace('-', "_");
            if !NAMES.contains(&&*name) {
                return Err(format!("there is no setting {name:?}: the settings are {}", NAMES.join(", ")));
            }
            Ok((name, value.to_owned()))
        };
        arguments.iter().map(parse).collect::<Parsed<_>>().map(Self).map_err(Failure::invalid)
    }

    pub fn choice(&self) -> Result<Choice> {
        let number = |text: &str| text.parse().map_err(|_| format!("{text:?} is not the number of a GPU, such as 0"));
        let on_host = || self.find("backend").is_some_and(|(_, backend)| backend.eq_ignore_ascii_case("host"));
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
        let named = |name: &str| PoolLog::open(name, device).map_err(|error| format!("cannot write {name:?}: {error}"));
        let unnamed = || {
            let folder = std::env::temp_dir();
            PoolLog::unnamed().map_err(|error| format!("cannot write in {}: {error}; set TMPDIR", folder.display()))
        };
        match (self.get("history", switch)?, self.get("log", named)?) {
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
        let variables: Vec<_> = found.map(|(origin, value)| format!("{origin}={value}")).collect();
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
        let parsed = self.find(name).map(|(origin, value)| parse(&value).map_err(|why| format!("{origin}: {why}")));
        parsed.transpose().map_err(Failure::invalid)
    }

    /// Where the value comes from, and the value. An empty one is the default, so an argument can undo a variable.
    fn find(&self, name: &str) -> Option<(String, String)> {
        let variable = format!("EBBPOOL_{}", name.to_uppercase());
        let from_variable =
            || std::env::var_os(&variable).map(|value| (variable.clone(), value.to_string_lossy().into()));
        let (origin, value) = self.0.iter().rfind(|(other, _)| other == name).cloned().or_else(from_variable)?;
        Some((origin, value.trim().trim_matches(['"', '\'']).to_owned())).filter(|(_, value)| !value.is_empty())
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
