//! Alternating rounds, and their medians and ratios.

use std::fmt;

pub const ROUNDS: usize = 7;

/// A backend. `measure` starts it afresh, so that none spins or sits in memory during another's turn.
pub struct Contender<'a> {
    pub name: String,
    pub measure: Box<dyn Fn() -> f64 + 'a>,
}

/// `contenders` are ours and then the peer's, which may come in several settings. Returns a table.
pub fn compare(unit: &'static str, contenders: &[Contender<'_>]) -> String {
    let mut rates: Vec<_> =
        contenders.iter().map(|contender| (contender.name.clone(), Vec::new())).collect();
    for round in 0..ROUNDS {
        // Each takes its turn at going first.
        for index in (0..contenders.len()).map(|turn| (round + turn) % contenders.len()) {
            let rate = (contenders[index].measure)();
            println!(
                "  round {} of {ROUNDS}: {rate:>8.2} {unit}  {}",
                round + 1,
                contenders[index].name
            );
            rates[index].1.push(rate);
        }
    }
    table(unit, &rates)
}

/// `rates` has each contender's rate in each round. Ours comes first.
fn table(unit: &str, rates: &[(String, Vec<f64>)]) -> String {
    let mut text = String::new();
    for (name, rates) in rates {
        text += &format!("  {name:<52}{} {unit}\n", Spread::of(rates));
    }
    let median = |rates: &[f64]| Spread::of(rates).median;
    let (_, best) = rates[1..]
        .iter()
        .max_by(|a, b| median(&a.1).total_cmp(&median(&b.1)))
        .expect("there is a peer");
    let ratios: Vec<f64> =
        rates[0].1.iter().zip(best).map(|(ours, theirs)| ours / theirs).collect();
    text + &format!("  {:<52}{}\n", "ratio to the peer's best, round by round", Spread::of(&ratios))
}

struct Spread {
    lowest: f64,
    median: f64,
    highest: f64,
}

impl Spread {
    fn of(values: &[f64]) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        Self {
            lowest: sorted[0],
            median: sorted[sorted.len() / 2],
            highest: sorted[sorted.len() - 1],
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>8.2}  ({:.2} to {:.2})", self.median, self.lowest, self.highest)
    }
}
