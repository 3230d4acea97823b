//! Summaries of measurements, and the Markdown tables that benchmarks print.

use std::fmt;
use std::time::Duration;

/// Repeated measurements of one quantity. Every summary of none is NaN.
#[derive(Debug, Clone, Default)]
pub struct Samples(Vec<f64>);

/// A Markdown table, ready for `docs/performance.md`.
#[derive(Debug, Clone)]
pub struct Table(Vec<Vec<String>>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    /// Records a duration in milliseconds.
    pub fn push_ms(&mut self, duration: Duration) {
        self.push(duration.as_secs_f64() * 1e3);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Interpolates between the two nearest samples; `percent` runs from 0 to 100.
    pub fn percentile(&self, percent: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let Some(last) = sorted.len().checked_sub(1) else { return f64::NAN };
        let rank = last as f64 * percent.clamp(0.0, 100.0) / 100.0;
        let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
        below + (above - below) * rank.fract()
    }

    pub fn median(&self) -> f64 {
        self.percentile(50.0)
    }

    pub fn min(&self) -> f64 {
        self.percentile(0.0)
    }

    pub fn max(&self) -> f64 {
        self.percentile(100.0)
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

/// The word for a target's outcome. A missed target is reported; it does not fail the run.
pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self(vec![headings.iter().map(ToString::to_string).collect()])
    }

    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        self.0.push(cells.iter().map(ToString::to_string).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column| self.0.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0);
        let widths: Vec<usize> = (0..self.0[0].len()).map(width).collect();
        let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
        for row in [&self.0[0], &rule].into_iter().chain(&self.0[1..]) {
            for (cell, width) in row.iter().zip(&widths) {
                write!(f, "| {cell:width$} ")?;
            }
            writeln!(f, "|")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate() {
        let samples: Samples = [4.0, 1.0, 3.0, 2.0].into_iter().collect();
        assert_eq!([samples.min(), samples.median(), samples.percentile(75.0), samples.max()], [1.0, 2.5, 3.25, 4.0]);
        assert!(Samples::default().median().is_nan());
    }

    #[test]
    fn columns_line_up() {
        let mut table = Table::new(&["path", "ms"]);
        table.row(&[&"direct", &1.5]);
        assert_eq!(table.to_string(), "| path   | ms  |\n| ------ | --- |\n| direct | 1.5 |\n");
    }
}
