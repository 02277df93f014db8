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
    rounds: Vec<f64>,
}

impl Series {
    fn new(name: String, rounds: Vec<f64>) -> Self {
        let mut sorted = rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        Self { name, median, lowest: sorted[0], highest: sorted[last], rounds }
    }
}

impl Table {
    pub fn new<'a>(unit: &str, rows: impl IntoIterator<Item = (&'a str, Vec<f64>)>) -> Self {
        let rows = rows.into_iter().map(|(name, rounds)| Series::new(name.into(), rounds));
        Self { unit: unit.into(), rows: rows.collect(), ratios: Vec::new() }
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
            for Series { name, median, lowest, highest, .. } in all {
                writeln!(out, "  {name:<64}{median:>10.2} ({lowest:.2} to {highest:.2}) {unit}")?;
            }
        }
        Ok(())
    }
}
