//! Alternating rounds, and their medians and ratios.

pub const ROUNDS: usize = 7;

/// A backend. `measure` starts it afresh, so that none spins or sits in memory during another's turn.
pub struct Contender<'a> {
    name: String,
    measure: Box<dyn Fn() -> f64 + 'a>,
}

impl<'a> Contender<'a> {
    pub fn new(name: impl Into<String>, measure: impl Fn() -> f64 + 'a) -> Self {
        Self { name: name.into(), measure: Box::new(measure) }
    }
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
        text += &Spread::of(rates).row(name, unit);
    }
    let median = |rates: &[f64]| Spread::of(rates).median;
    let (_, best) = rates[1..]
        .iter()
        .max_by(|a, b| median(&a.1).total_cmp(&median(&b.1)))
        .expect("there is a peer");
    let ratios: Vec<f64> =
        rates[0].1.iter().zip(best).map(|(ours, theirs)| ours / theirs).collect();
    text + &Spread::of(&ratios).row("ratio to the best of the others, round by round", "")
}

pub struct Spread {
    lowest: f64,
    median: f64,
    highest: f64,
}

impl Spread {
    pub fn of(values: &[f64]) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        Self {
            lowest: sorted[0],
            median: sorted[sorted.len() / 2],
            highest: sorted[sorted.len() - 1],
        }
    }

    pub fn row(&self, name: &str, unit: &str) -> String {
        let Self { lowest, median, highest } = self;
        format!("  {name:<52}{median:>8.2}  ({lowest:.2} to {highest:.2}) {unit}\n")
    }
}
