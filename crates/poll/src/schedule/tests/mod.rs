//! Which tasks get turns, and how long the poller may sleep.

mod harness;

use std::sync::Arc;

use harness::Asked::{Park, Turn, Unpark, WindDown, Woken};
use harness::{Harness, LEAST, MOST};

use crate::{Account, TenantId};

const DOZE: u64 = super::DOZE.as_micros() as u64;
const REFILL: u64 = super::REFILL.as_micros() as u64;

#[test]
fn a_round_gives_each_common_task_one_turn_and_tells_whether_any_had_work() {
    let mut harness = Harness::new();
    let keys = [harness.add(0), harness.add(0), harness.add(0)];
    harness.task(keys[1]).work = 2;
    for (now, has_work) in [(1, true), (2, true), (3, false)] {
        assert_eq!(harness.round(now), has_work);
        assert_eq!(keys.map(|key| harness.asked(key)), [[Turn]; 3]);
    }
}

#[test]
fn a_task_is_parked_one_budget_after_its_last_work_and_then_gets_no_turns() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.task(key).work = 1;
    harness.round(70);
    assert_eq!(harness.run_until_parked(key, 71), 70 + LEAST);
    harness.round(10_000);
    assert_eq!(harness.asked(key), []);
}

#[test]
fn a_task_with_work_is_not_parked_however_late_its_turn() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.task(key).work = 1;
    harness.round(10 * MOST);
    assert_eq!(harness.asked(key), [Turn]);
}

#[test]
fn parking_one_task_costs_the_others_no_turn() {
    let mut harness = Harness::new();
    let [idle, second, third] = [harness.add(0), harness.add(0), harness.add(0)];
    harness.task(second).work = 1;
    harness.task(third).work = 1;
    harness.round(LEAST);
    assert_eq!(harness.asked(idle), [Turn, Park]);
    assert_eq!([harness.asked(second), harness.asked(third)], [[Turn]; 2]);
}

#[test]
fn a_refused_park_is_undone_and_starts_the_budget_again() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.task(key).refuses_to_park = true;
    harness.round(LEAST);
    assert_eq!(harness.asked(key), [Turn, Park, Unpark]);
    assert_eq!(harness.idle_time(LEAST, LEAST), Some(0));
    harness.task(key).refuses_to_park = false;
    assert_eq!(harness.run_until_parked(key, LEAST + 1), 2 * LEAST);
}

#[test]
fn two_wakes_unpark_a_task_once_and_bring_it_one_turn() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.run_until_parked(key, 0);
    harness.wake(key, 5000);
    harness.wake(key, 5000);
    harness.round(5000);
    assert_eq!(harness.asked(key), [Unpark, Turn]);
}

#[test]
fn a_wake_puts_off_the_parking_of_an_active_task() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.wake(key, 90);
    assert_eq!(harness.run_until_parked(key, 90), 90 + LEAST);
}

#[test]
fn a_short_pause_lengthens_the_budget_and_a_long_one_shortens_it() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.run_until_parked(key, 0);
    harness.wake(key, 400);
    assert_eq!(harness.run_until_parked(key, 400), 400 + 800);
    harness.wake(key, 9000);
    assert_eq!(harness.run_until_parked(key, 9000), 9000 + 700);
}

#[test]
fn a_waker_takes_effect_when_the_doorbell_is_answered_and_only_once() {
    let mut harness = Harness::new();
    let [other, key] = [harness.add(0), harness.add(0)];
    let waker = harness.waker(key);
    harness.run_until_parked(key, 0);
    assert_eq!(harness.asked(other).last(), Some(&Park));
    waker.wake();
    harness.answer_doorbell(5000);
    harness.answer_doorbell(5000);
    harness.round(5000);
    assert_eq!(harness.asked(key), [Unpark, Woken, Turn]);
    assert_eq!(harness.asked(other), []);
}

#[test]
fn a_waker_that_outlives_its_task_keeps_no_other_from_waking() {
    let mut harness = Harness::new();
    let [gone, staying] = [harness.add(0), harness.add(0)];
    let wakers = [gone, staying, gone].map(|key| harness.waker(key));
    harness.recall(gone, 0);
    harness.round(0);
    for waker in wakers {
        waker.wake();
    }
    harness.answer_doorbell(1);
    assert_eq!(harness.asked(staying), [Turn, Woken]);
}

#[test]
fn a_parked_peer_gets_its_turn_in_the_same_round() {
    let mut harness = Harness::new();
    let peer = harness.add(0);
    harness.run_until_parked(peer, 0);
    let caller = harness.add(5000);
    harness.set_peer(caller, peer);
    assert!(harness.round(5000));
    assert_eq!(harness.asked(peer), [Unpark, Turn]);
}

#[test]
fn alarms_unpark_their_tasks_when_they_are_due_and_no_sooner() {
    let mut harness = Harness::new();
    let keys = [harness.add(0), harness.add(0), harness.add(0)];
    for (key, time) in keys.into_iter().zip([900, 500, 500]) {
        harness.set_alarm(key, time);
    }
    harness.round(LEAST);
    harness.round(499);
    assert_eq!(keys.map(|key| harness.asked(key)), [[Turn, Park]; 3]);
    harness.round(500);
    assert_eq!(
        keys.map(|key| harness.asked(key)),
        [vec![], vec![Unpark, Turn], vec![Unpark, Turn]]
    );
}

#[test]
fn an_alarm_does_not_lengthen_the_budget() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.set_alarm(key, 400);
    harness.run_until_parked(key, 0);
    assert_eq!(harness.run_until_parked(key, 400), 400 + LEAST);
}

#[test]
fn a_wake_before_the_alarm_cancels_it_and_counts_as_a_pause() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.set_alarm(key, 5000);
    harness.run_until_parked(key, 0);
    harness.task(key).alarm = None;
    harness.wake(key, 200);
    assert_eq!(harness.run_until_parked(key, 200), 200 + 400);
    assert_eq!(harness.idle_time(600, 600), None);
}

#[test]
fn a_recalled_task_leaves_after_one_more_turn_even_if_it_was_parked() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.set_alarm(key, 9000);
    harness.run_until_parked(key, 0);
    harness.recall(key, 5000);
    assert_eq!(harness.returned(), None);
    harness.round(5000);
    assert_eq!(harness.returned(), Some(vec![Unpark, WindDown, Turn, WindDown]));
    assert_eq!(harness.idle_time(5000, 5000), None, "its alarm has left with it");
}

#[test]
fn a_recalled_task_stays_until_it_has_wound_down_and_may_park_meanwhile() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.task(key).has_io_under_way = true;
    harness.recall(key, 0);
    assert_eq!(harness.run_until_parked(key, 0), LEAST);
    assert_eq!(harness.returned(), None);
    harness.task(key).has_io_under_way = false;
    harness.wake(key, 5000);
    harness.round(5000);
    assert_eq!(harness.returned(), Some(vec![Unpark, Turn, WindDown]));
}

#[test]
fn the_poller_sleeps_only_when_all_are_parked_and_until_the_first_alarm() {
    let mut harness = Harness::new();
    assert_eq!(harness.idle_time(0, 0), None);
    let [early, late] = [harness.add(0), harness.add(50)];
    harness.set_alarm(early, 900);
    harness.set_alarm(late, 500);
    harness.round(LEAST);
    assert_eq!(harness.idle_time(LEAST, LEAST), Some(0));
    harness.round(200);
    assert_eq!(harness.idle_time(200, 230), Some(270));
    assert_eq!(harness.idle_time(200, 600), Some(0), "the alarm is overdue");
}

#[test]
fn a_backlogged_task_is_polled_for_a_refill_and_then_lets_the_poller_doze() {
    let mut harness = Harness::new();
    let key = harness.add(0);
    harness.task(key).is_backlogged = true;
    assert_eq!(harness.idle_time(REFILL - 1, REFILL), Some(0));
    assert_eq!(harness.idle_time(REFILL, REFILL + 10), Some(DOZE - 10));
    // As a completion does.
    harness.wake(key, 500);
    assert_eq!(harness.idle_time(500, 500), Some(0));
}

#[test]
fn one_active_task_without_a_backlog_keeps_the_poller_awake() {
    for backlogs in [[true, false], [false, true]] {
        let mut harness = Harness::new();
        for is_backlogged in backlogs {
            let key = harness.add(0);
            harness.task(key).is_backlogged = is_backlogged;
        }
        assert_eq!(harness.idle_time(REFILL, REFILL), Some(0), "{backlogs:?}");
    }
}

#[test]
fn a_doze_ends_at_the_first_alarm_of_a_parked_or_a_backlogged_task() {
    let mut harness = Harness::new();
    let parked = harness.add(0);
    harness.set_alarm(parked, 1500);
    harness.run_until_parked(parked, 0);
    let backlogged = harness.add(200);
    harness.task(backlogged).is_backlogged = true;
    assert_eq!(harness.idle_time(1000, 1000), Some(500));
    harness.set_alarm(backlogged, 1200);
    assert_eq!(harness.idle_time(1000, 1000), Some(200));
}

#[test]
fn tenants_tasks_are_charged_for_their_rounds_and_follow_their_accounts() {
    let mut harness = Harness::new();
    let accounts = [(); 3].map(|()| Arc::new(Account::default()));
    for account in &accounts {
        let key = harness.add_with(Some(Arc::clone(account)), 0);
        harness.task(key).work = u32::MAX;
    }
    let mut run = |rounds: std::ops::Range<u64>| {
        let before = accounts.each_ref().map(|account| account.poller_time());
        rounds.for_each(|round| assert!(harness.round(10 * round)));
        [0, 1, 2].map(|at| (accounts[at].poller_time() - before[at]).as_micros().div_ceil(500) / 2)
    };
    assert_eq!(run(0..3001), [10, 10, 10]);
    let together = TenantId::unique();
    accounts[..2].iter().for_each(|account| account.assign(together, 1));
    accounts[2].assign(TenantId::unique(), 4);
    run(3001..4000);
    assert_eq!(run(4000..7000), [3, 3, 24]);
}

#[test]
fn a_tenants_task_is_parked_woken_and_recalled_like_any_other() {
    let mut harness = Harness::new();
    let [first, second] = [(); 2].map(|()| harness.add_with(Some(Arc::default()), 0));
    assert_eq!(harness.run_until_parked(first, 1), LEAST);
    assert_eq!(harness.idle_time(LEAST, LEAST), None);
    harness.task(second).work = 1;
    harness.wake(second, 200);
    assert!(harness.round(200) && !harness.round(201));
    harness.recall(first, 202);
    harness.round(202);
    assert!(harness.returned().is_some());
}
