//! The command line. The doc comments here are its help text.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Parser, Subcommand, ValueEnum, value_parser};
use ebbpool_settings::{Choice, RELEASES, UPSTREAMS, percent};
use ebbpool_trace::Workload;

use crate::control::{LimitArgs, ProcessArgs};
use crate::limit::Limit;
use crate::measure::DEFAULT_PASSES;
use crate::run::RunArgs;
use crate::settings::Then;
use crate::top::TopArgs;

const LOG_HELP: &str = "An RMM or ebbpool log, a PyTorch memory snapshot, viewer's page or profiler trace, or a table of \
                        buffer lifetimes: plain, gzip or xz, or - for standard input";

/// A stream-ordered GPU memory pool that gives memory back
#[derive(Parser)]
#[command(name = "ebbpool", bin_name = "ebbpool", version, no_binary_name = true)]
#[command(after_help = "Exit status: 0 done, 1 out of memory, 2 bad input or usage, 3 anything else.")]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Drive the pool with an allocation log or a generated workload
    Replay(ReplayArgs),
    /// Say where a log's memory went, whether it was fragmentation, and what ebbpool needs for it
    Report(ReportArgs),
    /// Time the pool on the random grid, on several streams and threads, and with many live blocks
    Bench(BenchArgs),
    /// Show the live and held memory of your running programs' pools
    Top(TopArgs),
    /// Have a running program release its free memory
    Trim(ProcessArgs),
    /// Change the limit of a running program's pools
    Limit(LimitArgs),
    /// Run a CUDA program, a Python script or any command with its GPU memory on one pool
    Run(RunArgs),
    /// Say which installed libraries `run` would hook, and compile their hooks (needs the Python package)
    #[command(disable_help_flag = true)]
    Check(PythonArgs),
}

/// Those of a command that only the Python package has.
#[derive(clap::Args)]
pub struct PythonArgs {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("input").required(true).args(["log", "workload"])))]
pub struct ReplayArgs {
    #[arg(help = LOG_HELP)]
    pub log: Option<PathBuf>,

    /// Generate the operations: random:N:MAXMIB or survivors:MAXMIB
    #[arg(long, value_name = "NAME")]
    pub workload: Option<Workload>,

    /// The device to read from a log of several
    #[arg(long, value_name = "N", conflicts_with = "workload")]
    pub log_device: Option<u32>,

    #[command(flatten)]
    pub target: TargetArgs,

    /// The most to hold: a size (8GiB), a share of the device (80%), or a multiple of the input's
    /// peak live bytes (1.03x)
    #[arg(long)]
    pub limit: Option<Limit>,

    /// Move pages rather than hold more than this above peak live, such as 3%
    #[arg(long, value_name = "PERCENT", value_parser = |text: &str| percent(text).map(|_| text.to_owned()))]
    pub slack: Option<String>,

    /// When the pool returns memory by itself
    #[arg(long, value_parser = one_of(&RELEASES), default_value = RELEASES[0].0, ignore_case = true)]
    pub release: String,

    /// What the pool draws on
    #[arg(long, value_parser = one_of(&UPSTREAMS), default_value = UPSTREAMS[0].0, ignore_case = true)]
    pub upstream: String,

    /// Track every allocation
    #[arg(long)]
    pub track: bool,

    /// Give memory back after the last pass. Each ends with a trim to 0
    #[arg(long, value_enum, value_name = "STEP", ignore_case = true)]
    pub then: Option<Then>,

    /// How often to replay the input. Blocks left live are freed between passes
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PASSES, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub passes: u32,

    /// Mark each block at both ends and in each page, and check the marks at its free and at the end
    #[arg(long)]
    pub verify: bool,

    /// Print one JSON object in place of the table
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct ReportArgs {
    #[arg(help = LOG_HELP)]
    pub log: PathBuf,

    /// Write a self-contained HTML page too
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// Compare the peak with that of another log, by call site
    #[arg(long, value_name = "OTHER_LOG")]
    pub against: Option<PathBuf>,

    /// The device to read from a log of several [default: the one that failed, or else the fullest]
    #[arg(long, value_name = "N")]
    pub log_device: Option<u32>,

    /// Print one JSON object in place of the sentences
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct BenchArgs {
    #[command(flatten)]
    pub target: TargetArgs,

    /// Print one JSON object in place of the tables
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct TargetArgs {
    /// Where the memory comes from
    #[arg(long, value_enum, default_value_t = BackendChoice::Auto, ignore_case = true)]
    pub backend: BackendChoice,

    /// The GPU to run on
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub device: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum BackendChoice {
    /// cuda if there is a GPU, else host
    Auto,
    /// GPU memory
    Cuda,
    /// Operating-system pages
    Host,
    /// A simulated 80 GiB device that checks every access
    Sim,
}

/// Lists the `choices` in the help, and gives the chosen name in lower case.
fn one_of<T>(choices: &[Choice<T>]) -> impl TypedValueParser<Value = String> {
    let values = choices.iter().map(|&(name, help, _)| PossibleValue::new(name).help(help));
    PossibleValuesParser::new(values).map(|name| name.to_lowercase())
}
