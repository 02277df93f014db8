//! What every device shows the operator: its name, its common counters, and its log lines.

use std::fmt::Display;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use crate::{ConfigNotice, Counter, MaxDelay};

const LOG_PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: u32 = 20;

#[derive(serde::Serialize)]
pub struct DeviceStatus {
    pub name: String,
    pub connected: AtomicBool,
    pub(crate) kicks: Counter,
    pub(crate) interrupts: Counter,
    pub(crate) ring_errors: Counter,
    #[serde(skip)]
    pub config_notice: ConfigNotice,
    #[serde(skip)]
    pub interrupt_delay: MaxDelay,
    /// The start of the current period, and the lines asked for since.
    #[serde(skip)]
    log_use: Mutex<(Instant, u32)>,
}

impl DeviceStatus {
    pub fn new(name: String) -> Self {
        Self {
            name,
            connected: AtomicBool::new(false),
            kicks: Counter::default(),
            interrupts: Counter::default(),
            ring_errors: Counter::default(),
            config_notice: ConfigNotice::default(),
            interrupt_delay: MaxDelay::default(),
            log_use: Mutex::new((Instant::now(), 0)),
        }
    }

    pub fn info(&self, message: impl Display) {
        if self.may_log() {
            info!("{}: {message}", self.name);
        }
    }

    pub fn warn(&self, message: impl Display) {
        if self.may_log() {
            warn!("{}: {message}", self.name);
        }
    }

    /// A guest can cause these lines at will, so each device has a ration.
    fn may_log(&self) -> bool {
        let Ok(mut log_use) = self.log_use.lock() else { return false };
        let (start, lines) = &mut *log_use;
        if start.elapsed() >= LOG_PERIOD {
            (*start, *lines) = (Instant::now(), 0);
        }
        *lines = lines.saturating_add(1);
        if *lines == LINES_PER_PERIOD + 1 {
            warn!("{}: too many messages; dropping them for up to {LOG_PERIOD:?}", self.name);
        }
        *lines <= LINES_PER_PERIOD
    }
}
