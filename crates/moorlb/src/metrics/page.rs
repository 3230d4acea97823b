//! Figures, and their Prometheus form.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;

use super::catalog::{self, Metric};
use super::{Metrics, lock};

/// By the metric's name, then by the values of its labels.
#[derive(Debug, Default)]
pub(crate) struct Samples(BTreeMap<&'static str, (&'static Metric, Series)>);

type Series = BTreeMap<Vec<String>, u64>;

impl Samples {
    /// `labels` are the values of the metric's labels, in their order.
    pub(crate) fn set(&mut self, metric: &'static Metric, labels: &[&str], value: impl TryInto<u64>) {
        debug_assert_eq!(labels.len(), metric.labels.len(), "{}", metric.name);
        // The encoder writes label values as they are.
        let escape = |text: &&str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let (_, series) = self.0.entry(metric.name).or_insert_with(|| (metric, Series::new()));
        series.insert(labels.iter().map(escape).collect(), value.try_into().unwrap_or(0));
    }

    fn encode(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        for (metric, series) in self.0.values() {
            let mut family = encoder.encode_descriptor(metric.name, metric.help, None, metric.kind)?;
            for (values, value) in series {
                let labels: Vec<_> = metric.labels.iter().copied().zip(values.iter().map(String::as_str)).collect();
                match metric.kind {
                    _ if labels.is_empty() => family.encode_gauge(value)?,
                    MetricType::Counter => {
                        family.encode_family(&labels)?.encode_counter::<[(&str, &str); 0], _, u64>(value, None)?;
                    }
                    _ => family.encode_family(&labels)?.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut process = Samples::default();
        process.set(&catalog::BUILD, &[env!("CARGO_PKG_VERSION")], 1);
        process.encode(&mut encoder)?;
        let parts = lock(&self.parts).clone();
        for part in parts {
            let (metric, histogram) = &part.syncs;
            histogram.encode(encoder.encode_descriptor(metric.name, metric.help, None, metric.kind)?)?;
            let samples = lock(&part.state).samples.clone();
            samples.encode(&mut encoder)?;
        }
        Ok(())
    }
}
