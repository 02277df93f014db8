//! Asks the witness from a thread of its own, so that reads and writes go on while it does not answer.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gangway_sealed::{Refusal, SealedHead, Witness};

use super::log::log;
use super::name::Name;
use super::queue::lock;

/// How long the disk's other requests wait for each look at the answer.
const PATIENCE: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(250);

type Shared = Arc<Mutex<dyn Witness>>;

pub struct Patient {
    witness: Shared,
    requests: mpsc::Sender<[SealedHead; 2]>,
    answers: Receiver<Result<(), Refusal>>,
    is_waiting: bool,
}

impl Patient {
    pub fn new(witness: impl Witness + 'static, name: Name) -> Self {
        let witness: Shared = Arc::new(Mutex::new(witness));
        let ((requests, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let shared = witness.clone();
        std::thread::spawn(move || {
            inbox.iter().try_for_each(|it| outbox.send(insist(&shared, &name, it)))
        });
        Self { witness, requests, answers, is_waiting: false }
    }
}

fn insist(witness: &Shared, name: &Name, [old, new]: [SealedHead; 2]) -> Result<(), Refusal> {
    let mut has_failed = false;
    loop {
        match lock(witness).advance(&old, &new) {
            Err(Refusal::Unreachable(_)) if has_failed => std::thread::sleep(RETRY),
            Err(outage @ Refusal::Unreachable(_)) => {
                log(name, format!("flushes wait, because {outage}"))
            }
            answer => {
                if has_failed {
                    log(name, "the witness answers again");
                }
                return answer;
            }
        }
        has_failed = true;
    }
}

impl Witness for Patient {
    fn create(&mut self, head: &SealedHead) -> Result<(), Refusal> {
        lock(&self.witness).create(head)
    }

    fn read(&mut self) -> Result<SealedHead, Refusal> {
        lock(&self.witness).read()
    }

    fn claim(&mut self) -> Result<SealedHead, Refusal> {
        lock(&self.witness).claim()
    }

    fn advance(&mut self, old: &SealedHead, new: &SealedHead) -> Result<(), Refusal> {
        if !self.is_waiting {
            self.requests.send([*old, *new]).expect("the thread outlasts this");
        }
        let answer = self.answers.recv_timeout(PATIENCE);
        self.is_waiting = answer.is_err();
        answer.unwrap_or_else(|_| Err(Refusal::Unreachable("it has not answered yet".into())))
    }
}
