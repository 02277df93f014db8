//! Counts a thread's work against a tenant's share, as if a poller had done it.

use std::sync::Arc;
use std::time::Duration;

use crate::{Account, Context, Pool, Task, TaskHandle};

/// A thread may get so far ahead of its share.
const CREDIT: Duration = Duration::from_millis(2);

pub struct Meter {
    account: Arc<Account>,
    debtor: Option<TaskHandle<Debtor>>,
}

/// It takes turns for as long as its account owes time, and each pays some off. On a poller that
/// nobody else wants, that takes no time to speak of.
struct Debtor(Arc<Account>);

impl Meter {
    pub fn new(pollers: &Pool, account: Arc<Account>) -> Self {
        let (task, payer) = (Debtor(Arc::clone(&account)), Some(Arc::clone(&account)));
        Self { debtor: Some(pollers.least_loaded().attach(task, None, payer)), account }
    }

    pub fn charge(&self, time: Duration) {
        self.account.owe(time);
        if self.account.debt() > CREDIT / 2 {
            self.debtor.iter().for_each(|debtor| debtor.call(|_, _| ()));
        }
    }

    /// If so, the thread should wait.
    pub fn is_overdrawn(&self) -> bool {
        self.account.debt() > CREDIT
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.debtor.take().map(TaskHandle::detach);
    }
}

impl Task for Debtor {
    fn turn(&mut self, _: &mut Context<'_>) -> bool {
        !self.0.debt().is_zero()
    }

    fn park(&mut self) -> bool {
        true
    }

    fn unpark(&mut self) {}

    fn readable(&mut self, _: u64) {}
}
