//! Lines up columns of text and numbers.

use unicode_width::UnicodeWidthStr;

/// The first `text_columns` are set to the left, and the others to the right. Nothing for no rows.
pub(super) fn table(
    header: &[&str],
    text_columns: usize,
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let rows: Vec<Vec<String>> = [header.iter().map(|title| title.to_uppercase()).collect()]
        .into_iter()
        .chain(rows)
        .collect();
    let mut lines = vec![String::new(); rows.len()];
    for column in 0..header.len() {
        let width = rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
        for (line, row) in lines.iter_mut().zip(&rows) {
            let (cell, padding) = (&row[column], " ".repeat(width - row[column].width()));
            *line += &if column < text_columns {
                format!("{cell}{padding}  ")
            } else {
                format!("{padding}{cell}  ")
            };
        }
    }
    lines.iter().filter(|_| rows.len() > 1).map(|line| line.trim_end().to_owned() + "\n").collect()
}

/// With a blank line between those that have rows.
pub(super) fn join(tables: impl IntoIterator<Item = String>) -> String {
    tables.into_iter().filter(|table| !table.is_empty()).collect::<Vec<_>>().join("\n")
}

/// Each unit is a thousand of the one before.
pub(super) fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut step = 0;
    while value >= 999.5 && step + 1 < units.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    let decimals = usize::from(step > 0 && value < 9.95);
    format!("{value:.decimals$}{}", units[step])
}

pub(super) fn time(nanos: Option<f64>) -> String {
    nanos.map_or("-".into(), |nanos| scaled(nanos, &["ns", "us", "ms", "s"]))
}

/// In the largest unit that keeps it whole, as `resize` takes it.
pub(super) fn size(bytes: &serde_json::Value) -> String {
    let Some(bytes) = bytes.as_u64() else { return "-".into() };
    let unit = (bytes.trailing_zeros() / 10).min(4);
    format!("{}{}", bytes >> (10 * unit), ["", "K", "M", "G", "T"][unit as usize])
}
