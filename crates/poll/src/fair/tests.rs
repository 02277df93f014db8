//! A poller with a made-up clock, whose tasks have work when they are told to.

use super::*;

const MICRO: Duration = Duration::from_micros(1);

struct Task {
    seat: Seat,
    tenant: usize,
    /// The turns that will find work, and what each costs.
    work: u64,
    cost: Duration,
}

#[derive(Default)]
struct Poller {
    fair: Fair,
    tasks: Vec<Task>,
    /// Each with its weight, and the time that it has had.
    tenants: Vec<(TenantId, u32, Duration)>,
}

impl Poller {
    /// Adds a tenant with a task for each cost, and returns the first of those.
    fn add(&mut self, weight: u32, work: u64, costs: &[Duration]) -> usize {
        let (id, first) = (TenantId::unique(), self.tasks.len());
        for &cost in costs {
            let seat = self.fair.join(id);
            self.fair.enqueue(seat, self.tasks.len());
            self.tasks.push(Task { seat, tenant: self.tenants.len(), work, cost });
        }
        self.tenants.push((id, weight, Duration::ZERO));
        first
    }

    /// Returns the task that had work, and how many turns there were.
    fn round(&mut self) -> (Option<usize>, usize) {
        self.fair.begin_round();
        let mut turns = 0;
        while let Some(key) = self.fair.next_task() {
            turns += 1;
            let task = &mut self.tasks[key];
            self.fair.enqueue(task.seat, key);
            if task.work > 0 {
                task.work -= 1;
                let (_, weight, time) = &mut self.tenants[task.tenant];
                *time += task.cost;
                self.fair.end_round(task.cost, *weight);
                return (Some(key), turns);
            }
        }
        (None, turns)
    }

    /// Returns each tenant's time in so many further rounds.
    fn run(&mut self, rounds: usize) -> Vec<f64> {
        self.tenants.iter_mut().for_each(|(_, _, time)| *time = Duration::ZERO);
        (0..rounds).for_each(|_| _ = self.round());
        self.tenants.iter().map(|(_, _, time)| time.as_secs_f64()).collect()
    }
}

#[track_caller]
fn assert_near(ratio: f64, wanted: f64) {
    assert!((ratio / wanted - 1.0).abs() < 0.03, "{ratio} for {wanted}");
}

#[test]
fn shares_follow_the_weights_whatever_the_queues_and_the_costs() {
    for seed in 0..50 {
        let (mut dice, mut poller) = (fastrand::Rng::with_seed(seed), Poller::default());
        let weights: Vec<u32> = (0..dice.usize(2..8)).map(|_| dice.u32(1..=8)).collect();
        for &weight in &weights {
            let costs: Vec<_> = (0..dice.usize(1..40)).map(|_| MICRO * dice.u32(1..60)).collect();
            poller.add(weight, u64::MAX, &costs);
        }
        let times = poller.run(50_000);
        for (time, weight) in times.iter().zip(&weights) {
            assert_near(time / times[0], f64::from(*weight) / f64::from(weights[0]));
        }
    }
}

#[test]
fn a_quiet_tenant_is_served_next_beside_any_number_of_busy_ones() {
    let mut poller = Poller::default();
    (0..200).for_each(|_| _ = poller.add(1, u64::MAX, &[20 * MICRO; 4]));
    let quiet = poller.add(1, 0, &[MICRO; 3]);
    for turn in 0..100 {
        poller.run(400 + turn);
        poller.tasks[quiet + turn % 3].work = 1;
        assert_eq!(poller.round().0, Some(quiet + turn % 3));
    }
}

#[test]
fn idle_time_goes_to_whoever_wants_it_and_earns_only_a_short_burst() {
    let mut poller = Poller::default();
    let [_, late] = [u64::MAX, 0].map(|work| poller.add(1, work, &[10 * MICRO]));
    assert_eq!(poller.run(10_000), [0.1, 0.0]);
    poller.tasks[late].work = u64::MAX;
    let burst = (0..).take_while(|_| poller.round().0 == Some(late)).count() as u32;
    assert!((CREDIT..=CREDIT + 30 * MICRO).contains(&(burst * 10 * MICRO)), "{burst} turns");
    let times = poller.run(10_000);
    assert_near(times[0] / times[1], 1.0);
}

#[test]
fn pausing_between_turns_gains_a_tenant_nothing() {
    let mut poller = Poller::default();
    let [_, sly] =
        [(u64::MAX, MICRO), (0, 50 * MICRO)].map(|(work, cost)| poller.add(1, work, &[cost]));
    for _ in 0..100_000 {
        if poller.tasks[sly].work == 0 {
            poller.round();
            poller.tasks[sly].work = 1;
        }
        poller.round();
    }
    assert_near(poller.tenants[1].2.as_secs_f64() / poller.tenants[0].2.as_secs_f64(), 1.0);
}

#[test]
fn idle_tasks_cost_a_round_a_bounded_number_of_turns_and_each_gets_some() {
    let mut poller = Poller::default();
    let busy = poller.add(1, u64::MAX, &[MICRO]);
    (0..100).for_each(|_| _ = poller.add(1, 0, &[MICRO; 10]));
    // Until its first turn, it is one of the idle.
    poller.run(20);
    for _ in 0..1000 {
        let (worker, turns) = poller.round();
        assert!(worker == Some(busy) && turns <= LOOKS + LOOKS_FOR_TENANT + 1, "{turns}");
    }
    poller.tasks.iter_mut().skip(1).step_by(97).for_each(|task| task.work = 1);
    poller.run(100);
    assert!(poller.tasks.iter().skip(1).all(|task| task.work == 0));
}

#[test]
fn work_on_a_tenants_behalf_counts_against_its_share() {
    let mut poller = Poller::default();
    for _ in 0..2 {
        poller.add(1, u64::MAX, &[10 * MICRO]);
    }
    for _ in 0..10_000 {
        if poller.round().0 == Some(0) {
            poller.fair.charge(poller.tenants[0].0, 20 * MICRO, 1);
        }
    }
    assert_near(poller.tenants[1].2.as_secs_f64() / poller.tenants[0].2.as_secs_f64(), 3.0);
}

#[test]
fn a_turn_that_loses_its_cpu_does_not_shut_a_quiet_tenant_out() {
    let mut poller = Poller::default();
    (0..64).for_each(|_| _ = poller.add(1, u64::MAX, &[10 * MICRO]));
    let quiet = poller.add(1, 0, &[Duration::from_millis(20)]);
    poller.run(10_000);
    poller.tasks[quiet].work = 2;
    assert_eq!([poller.round().0, poller.round().0], [Some(quiet); 2]);
}

#[test]
fn a_tenant_is_forgotten_with_its_last_task() {
    let mut fair = Fair::default();
    let seat = fair.join(TenantId::unique());
    fair.enqueue(seat, 7);
    fair.begin_round();
    assert_eq!(fair.next_task(), Some(7));
    fair.leave(seat);
    assert!(fair.next_task().is_none() && fair.tenants.is_empty() && fair.seats.is_empty());
}

#[test]
fn in_a_crowd_one_request_at_a_time_is_served_next_but_only_out_of_spare_time() {
    // Returns the longest wait in rounds, and the part of the time that the tenant has had.
    let ask = |pause: usize, cost: u32| {
        let mut poller = Poller::default();
        (0..128).for_each(|_| _ = poller.add(1, u64::MAX, &[20 * MICRO]));
        let quiet = poller.add(1, 0, &[cost * MICRO]);
        poller.run(2000);
        poller.run(0);
        let mut longest = 0;
        for _ in 0..2000 {
            poller.tasks[quiet].work = 1;
            longest = longest.max((1..).find(|_| poller.round().0 == Some(quiet)).unwrap());
            (0..pause).for_each(|_| _ = poller.round());
        }
        let total: Duration = poller.tenants.iter().map(|tenant| tenant.2).sum();
        (longest, poller.tenants[128].2.div_duration_f64(total))
    };
    let (wait, part) = ask(10, 4);
    assert!(wait == 1 && part > 2.0 / 129.0, "{wait} {part}");
    let (_, part) = ask(1, 100);
    assert!(part < 1.0 / 129.0 + 1.0 / 31.0, "{part}");
}
