//! Draws ratios with their spread, on a logarithmic scale.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::Outcome;
use super::table::Series;

const WIDTH: u32 = 960;
const LABELS_WIDTH: u32 = 520;
const LINE_HEIGHT: u32 = 17;
const MARGIN: u32 = 16;
const INK: RGBColor = RGBColor(0x1f, 0x5f, 0xa8);

/// `None` if the cases have no ratios.
pub fn draw(cases: &[&Outcome], notes: &[String]) -> Result<Option<String>> {
    let mut lines: Vec<(String, Option<&Series>)> = Vec::new();
    for Outcome { name, tables } in cases.iter().filter(|case| !case.tables[0].ratios.is_empty()) {
        lines.push((format!("{name} ({})", tables[0].unit), None));
        lines.extend(tables[0].ratios.iter().map(|ratio| (ratio.name.clone(), Some(ratio))));
    }
    if lines.is_empty() {
        return Ok(None);
    }
    let ratios = lines.iter().filter_map(|(_, ratio)| *ratio);
    let least =
        ratios.clone().map(|ratio| ratio.interval[0].max(1e-3)).fold(0.5, f64::min).log2().floor();
    let most = ratios.map(|ratio| ratio.interval[1]).fold(2.0, f64::max).log2().ceil();

    let (mut svg, count) = (String::new(), lines.len() as u32);
    let plot_height = (count + 2) * LINE_HEIGHT + 2 * MARGIN;
    let size = (WIDTH, plot_height + notes.len() as u32 * LINE_HEIGHT + MARGIN);
    let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    page.fill(&WHITE)?;
    let (plot, foot) = page.split_vertically(plot_height);
    let mut chart = ChartBuilder::on(&plot)
        .margin(MARGIN)
        .x_label_area_size(2 * LINE_HEIGHT)
        .y_label_area_size(LABELS_WIDTH)
        .build_cartesian_2d(least..most, f64::from(count)..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .disable_y_axis()
        .max_light_lines(0)
        .x_labels((most - least) as usize + 1)
        .x_label_formatter(&|power| format!("{}×", (power.exp2() * 100.0).round() / 100.0))
        .label_style(font(FontStyle::Normal))
        .draw()?;
    let area = chart.plotting_area();
    area.draw(&PathElement::new([(0.0, 0.0), (0.0, count.into())], BLACK))?;

    for (number, (label, ratio)) in (0..).zip(&lines) {
        let middle = f64::from(number) + 0.5;
        let (left, height) = chart.backend_coord(&(least, middle));
        let Some(Series { median, interval: [low, high], .. }) = ratio else {
            page.draw_text(label, &font(FontStyle::Bold), (MARGIN as i32, height))?;
            continue;
        };
        let at = |ratio: &f64| (ratio.log2().max(least), middle);
        area.draw(&PathElement::new([at(low), at(high)], INK.stroke_width(2)))?;
        area.draw(&Circle::new(at(median), 4, INK.filled()))?;
        page.draw_text(label, &font(FontStyle::Normal), (2 * MARGIN as i32, height))?;
        page.draw_text(&format!("{median:.2}"), &font(FontStyle::Normal), (left - 44, height))?;
    }
    for (number, note) in (0..).zip(notes) {
        let place = (MARGIN as i32, number * LINE_HEIGHT as i32);
        foot.draw_text(note, &font(FontStyle::Italic), place)?;
    }
    page.present()?;
    drop((chart, plot, foot, page));
    Ok(Some(svg))
}

fn font(style: FontStyle) -> TextStyle<'static> {
    TextStyle::from(("sans-serif", 15, style).into_font()).pos(Pos::new(HPos::Left, VPos::Center))
}
