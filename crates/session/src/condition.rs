//! Whether a device can work, and if not, why.

use std::fmt::Display;

/// The names are released, in `list` and in the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    Ok,
    /// An attempt to start it is under way.
    Starting,
    /// The last attempt to start it has failed, and another follows.
    Retrying,
    /// It has been removed, and waits for its I/O to end.
    Stopping,
    VmmRefused,
    QueueStopped,
    /// The operator holds its requests.
    Paused,
    StoreFull,
    StoreStalled,
    StoreFailing,
    LinkDown,
    LinkGone,
    /// Its TAP has been renamed, or has left for another namespace.
    LinkMoved,
    OutOfFiles,
    OutOfThreads,
}

/// A condition other than `Ok`, with its cause in words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trouble {
    pub condition: Condition,
    pub cause: String,
}

impl Trouble {
    pub fn new(condition: Condition, cause: impl Display) -> Self {
        Self { condition, cause: cause.to_string() }
    }

    pub fn out_of_files() -> Self {
        let cause = "the daemon is at its limit on open files: raise LimitNOFILE";
        Self::new(Condition::OutOfFiles, cause)
    }

    pub fn out_of_threads() -> Self {
        let cause = "the daemon is at its limit on threads: raise TasksMax and LimitNPROC";
        Self::new(Condition::OutOfThreads, cause)
    }
}
