//! Figures, their spread and their ratios.

use std::fmt;

use serde::Serialize;

#[derive(Serialize)]
pub struct Table {
    pub unit: String,
    pub rows: Vec<Series>,
    /// Each is taken round by round.
    pub ratios: Vec<Series>,
}

#[derive(Serialize)]
pub struct Series {
    pub name: String,
    pub median: f64,
    pub lowest: f64,
    pub highest: f64,
    /// Holds the true median with 95% confidence. With fewer than six rounds it is their whole range, and less sure.
    pub interval: [f64; 2],
    rounds: Vec<f64>,
}

/// How many rounds the interval leaves out at each end. Each falls below the true median as a coin falls
/// heads, whatever the noise is like.
fn outliers(rounds: usize) -> usize {
    let (mut chance, mut sum) = (0.5_f64.powi(rounds as i32), 0.0);
    let is_unlikely = |&below: &usize| {
        sum += chance;
        chance *= (rounds - below) as f64 / (below + 1) as f64;
        sum <= 0.025
    };
    (0..rounds / 2).take_while(is_unlikely).count().saturating_sub(1)
}

impl Series {
    fn new(name: String, rounds: Vec<f64>) -> Self {
        let mut sorted = rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        let cut = outliers(sorted.len());
        let interval = [sorted[cut], sorted[last - cut]];
        Self { name, median, lowest: sorted[0], highest: sorted[last], interval, rounds }
    }
}

impl Table {
    pub fn new<'a>(unit: &str, rows: impl IntoIterator<Item = (&'a str, Vec<f64>)>) -> Self {
        let rows = rows.into_iter().map(|(name, rounds)| Series::new(name.into(), rounds));
        Self { unit: unit.into(), rows: rows.collect(), ratios: Vec::new() }
    }

    pub fn rounds(&self) -> usize {
        self.rows[0].rounds.len()
    }

    /// Replaces the ratios with those of these pairs of rows. A row with a zero in it divides nothing.
    pub fn divide(&mut self, pairs: impl IntoIterator<Item = (usize, usize)>) {
        let pairs = pairs.into_iter().map(|(over, under)| (&self.rows[over], &self.rows[under]));
        let ratios = pairs.filter(|(_, under)| under.lowest > 0.0).map(|(over, under)| {
            let rounds = over.rounds.iter().zip(&under.rounds).map(|(over, under)| over / under);
            Series::new(format!("{} / {}", over.name, under.name), rounds.collect())
        });
        self.ratios = ratios.collect();
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (all, unit) in [(&self.rows, self.unit.as_str()), (&self.ratios, "times")] {
            for Series { name, median, interval: [low, high], .. } in all {
                writeln!(out, "  {name:<64}{median:>10.2} ({low:.2} to {high:.2}) {unit}")?;
            }
        }
        Ok(())
    }
}
