//! Alternating rounds, and their medians and ratios.

pub const ROUNDS: usize = 7;

/// A backend. `measure` starts it afresh, so that none spins or sits in memory during another's turn.
pub struct Contender<'a> {
    name: String,
    measure: Box<dyn Fn() -> Vec<f64> + 'a>,
}

impl<'a> Contender<'a> {
    pub fn new(name: impl Into<String>, measure: impl Fn() -> f64 + 'a) -> Self {
        Self::with_figures(name, move || vec![measure()])
    }

    /// For a run that gives several figures.
    pub fn with_figures(name: impl Into<String>, measure: impl Fn() -> Vec<f64> + 'a) -> Self {
        Self { name: name.into(), measure: Box::new(measure) }
    }
}

/// `contenders` are ours and then the peer's, which may come in several settings. Returns a table.
pub fn compare(unit: &str, contenders: &[Contender<'_>]) -> String {
    compare_all(&[unit], contenders)
}

/// Returns a table for each unit.
pub fn compare_all(units: &[&str], contenders: &[Contender<'_>]) -> String {
    let blank: Vec<_> = contenders.iter().map(|it| (it.name.clone(), Vec::new())).collect();
    let mut results = vec![blank; units.len()];
    for round in 0..ROUNDS {
        // Each takes its turn at going first.
        for index in (0..contenders.len()).map(|turn| (round + turn) % contenders.len()) {
            let Contender { name, measure } = &contenders[index];
            for ((figure, unit), rates) in measure().into_iter().zip(units).zip(&mut results) {
                println!("  round {} of {ROUNDS}: {figure:>8.2} {unit}  {name}", round + 1);
                rates[index].1.push(figure);
            }
        }
    }
    units.iter().zip(results).map(|(unit, rates)| table(unit, &rates)).collect()
}

/// `rates` has each contender's rate in each round. Ours comes first.
fn table(unit: &str, rates: &[(String, Vec<f64>)]) -> String {
    let (name, ours) = &rates[0];
    let mut text = Spread::of(ours).row(name, unit);
    for (name, theirs) in &rates[1..] {
        let ratios: Vec<f64> =
            ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
        text += &Spread::of(theirs).row(name, unit);
        text += &Spread::of(&ratios).row("  the first over this, round by round", "");
    }
    text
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

    /// The highest over the lowest.
    pub fn width(&self) -> f64 {
        self.highest / self.lowest
    }

    pub fn row(&self, name: &str, unit: &str) -> String {
        let Self { lowest, median, highest } = self;
        format!("  {name:<56}{median:>8.2}  ({lowest:.2} to {highest:.2}) {unit}\n")
    }
}
