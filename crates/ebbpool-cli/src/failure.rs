//! Why the command stopped, and the exit status that says so.

use std::io;

pub const DONE: u8 = 0;
pub const OUT_OF_MEMORY: u8 = 1;
pub const USAGE: u8 = 2;
pub const OTHER: u8 = 3;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Input(String),
    #[error(transparent)]
    Pool(#[from] ebbpool::Error),
    #[error(transparent)]
    Kernel(#[from] ebbpool_kernels::Error),
    #[error(transparent)]
    Report(#[from] ebbpool_report::Error),
    #[error("cannot start {0}")]
    Start(String),
    #[error("verification failed: {0}")]
    Verify(String),
    #[error("cannot write to standard output: {0}")]
    Output(io::Error),
    #[error(
        "`{0}` is part of the Python package: with the Python that runs your program, run `python -m pip install .` in \
         a checkout of ebbpool, and then `python -m ebbpool {0}`"
    )]
    NeedsPython(&'static str),
}

impl Failure {
    pub fn status(&self) -> u8 {
        match self {
            Self::Pool(ebbpool::Error::OutOfMemory(_)) => OUT_OF_MEMORY,
            Self::Input(_) | Self::NeedsPython(_) | Self::Pool(ebbpool::Error::InvalidArgument(_)) => USAGE,
            _ => OTHER,
        }
    }
}

impl From<ebbpool::FreeError> for Failure {
    #[cold]
    fn from(error: ebbpool::FreeError) -> Self {
        Self::Pool(error.into())
    }
}
