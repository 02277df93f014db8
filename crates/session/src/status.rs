//! What every device shows the operator: its name, its common counters, its troubles and its log lines.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gangway_poll::Account;
use tracing::{info, warn};

use crate::{ConfigNotice, Counter, MaxDelay, Trouble};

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
    pub account: Arc<Account>,
    #[serde(skip)]
    pub config_notice: ConfigNotice,
    #[serde(skip)]
    pub interrupt_delay: MaxDelay,
    /// By queue, and under `None` that of the last connection.
    #[serde(skip)]
    troubles: Mutex<BTreeMap<Option<usize>, Trouble>>,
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
            account: Arc::default(),
            config_notice: ConfigNotice::default(),
            interrupt_delay: MaxDelay::default(),
            troubles: Mutex::default(),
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

    /// What keeps a VMM from using the device.
    pub fn trouble(&self) -> Option<Trouble> {
        self.troubles().values().next().cloned()
    }

    /// Logs the trouble of a queue or, with none, of a connection. It shows until a queue starts.
    pub fn report(&self, queue: Option<usize>, trouble: Trouble) {
        self.warn(&trouble.cause);
        self.troubles().insert(queue, trouble);
    }

    pub(crate) fn note_start_of(&self, queue: usize) {
        self.troubles().retain(|other, _| other.is_some_and(|other| other != queue));
    }

    pub(crate) fn forget_queues(&self) {
        self.troubles().retain(|queue, _| queue.is_none());
    }

    fn troubles(&self) -> MutexGuard<'_, BTreeMap<Option<usize>, Trouble>> {
        self.troubles.lock().expect("nothing panics under this lock")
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
