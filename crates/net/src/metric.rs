//! How a metric is declared. Names and labels are a public interface: they can only grow.

#[derive(Debug)]
pub struct Metric {
    /// Without the `moorlb_` in front, or a counter's `_total`.
    pub name: &'static str,
    pub kind: Kind,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

/// Declares a constant for each metric. A name in front adds a list of them all, for the reference.
#[macro_export]
macro_rules! metrics {
    ($($constant:ident = $kind:ident $name:literal [$($label:ident),*] $help:literal;)+) => {
        $(pub(crate) const $constant: $crate::metric::Metric = $crate::metric::Metric {
            name: $name,
            kind: $crate::metric::Kind::$kind,
            labels: &[$(stringify!($label)),*],
            help: $help,
        };)+
    };
    ($list:ident: $($constant:ident = $kind:ident $name:literal $labels:tt $help:literal;)+) => {
        $crate::metrics! { $($constant = $kind $name $labels $help;)+ }
        #[cfg(test)]
        pub(crate) const $list: &[$crate::metric::Metric] = &[$($constant),+];
    };
}
