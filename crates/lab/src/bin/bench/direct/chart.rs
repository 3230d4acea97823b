//! The cost of a connection on each path, as an SVG bar chart.

use super::Costs;
use super::cluster::Path;

const LEFT: f64 = 250.0;
const WIDTH: f64 = 440.0;
/// Longer bars are cut off here, so that the short ones stay readable.
const LONGEST: f64 = 2.5;
const COLOURS: [&str; 2] = ["#1f6fb2", "#e08a1e"];

pub(super) fn draw(series: [&Costs; 2]) -> String {
    let paths = Path::WITHOUT_TUNNEL.iter().copied().filter(|path| ![Path::Bare, Path::Passing].contains(path));
    let height = 70 + 44 * paths.clone().count();
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="-30 0 820 {height}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<rect x="-30" width="100%" height="100%" fill="white"/>"#.to_owned(),
        text(10.0, 22, "start", "Cost of one short TCP connection, relative to the limit. Shorter is better."),
    ];
    for (index, (costs, colour)) in series.iter().zip(COLOURS).enumerate() {
        let (x, plural) = (LEFT + 130.0 * index as f64, if costs.services == 1 { "" } else { "s" });
        lines.push(bar(x, 34, 14.0, colour));
        lines.push(text(x + 20.0, 46, "start", &format!("{} Service{plural}", costs.services)));
        for (row, path) in paths.clone().enumerate() {
            let (ratio, y) = (costs.ratio(path, Path::Limit), 64 + 44 * row + 17 * index);
            let length = WIDTH * ratio.min(LONGEST) / LONGEST;
            lines.push(bar(LEFT, y, length, colour));
            let cut = if ratio > LONGEST { " (cut off)" } else { "" };
            lines.push(text(LEFT + length + 6.0, y + 12, "start", &format!("{ratio:.2}{cut}")));
        }
    }
    lines.extend(paths.enumerate().map(|(row, path)| text(LEFT - 8.0, 85 + 44 * row, "end", path.name())));
    lines.join("\n") + "\n</svg>\n"
}

fn bar(x: f64, y: usize, length: f64, colour: &str) -> String {
    format!(r#"<rect x="{x}" y="{y}" width="{length:.0}" height="15" fill="{colour}"/>"#)
}

fn text(x: f64, y: usize, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y}" text-anchor="{anchor}">{words}</text>"#)
}
