//! The table of what is mapped where, printed again whenever it changes.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use moorlb_net::{Binding, Mapping, Protocol};
use moorlb_plan::text;

use crate::commands::output;

/// A longer table is printed whole only once; after that, only its changed rows are.
const LONGEST_REPRINT: usize = 40;

#[derive(Default)]
pub(super) struct Table {
    shown: Option<BTreeSet<Row>>,
}

/// A run of consecutive ports that are otherwise alike.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Row {
    protocol: Protocol,
    address: IpAddr,
    first: u16,
    last: u16,
    owner: String,
    targets: String,
    state: String,
}

impl Row {
    pub(super) fn new(mapping: &Mapping, binding: &Binding, problem: Option<&str>) -> Self {
        let port = mapping.frontend.port;
        let target = |address: SocketAddr| match address.port() == port.number {
            true => address.ip().to_string(),
            false => address.to_string(),
        };
        Self {
            protocol: port.protocol,
            address: mapping.frontend.address,
            first: port.number,
            last: port.number,
            owner: mapping.owner.clone(),
            targets: text::some(mapping.targets.iter().map(|each| target(each.address))),
            state: match (binding, problem) {
                (Binding::HeldBy(holder), _) => format!("not open: held by {holder}"),
                (Binding::Failed(cause), _) => format!("not open: {cause}"),
                (Binding::Open, Some(problem)) => format!("open, but: {problem}"),
                (Binding::Open, None) if mapping.targets.is_empty() => "open, but it has no backend".into(),
                (Binding::Open, None) => "open".into(),
            },
        }
    }

    fn absorbs(&mut self, next: &Self) -> bool {
        let alike = Self { first: self.first, last: self.last, ..next.clone() } == *self;
        let continues = alike && self.last.checked_add(1) == Some(next.first);
        self.last = if continues { next.last } else { self.last };
        continues
    }

    fn cells(&self) -> Vec<String> {
        let mut place = SocketAddr::new(self.address, self.first).to_string();
        if self.last != self.first {
            place += &format!("-{}", self.last);
        }
        let targets = if self.targets.is_empty() { "-" } else { &self.targets };
        vec![place, self.protocol.to_string(), self.owner.clone(), targets.into(), self.state.clone()]
    }
}

impl Table {
    /// The text to print, if anything has changed.
    pub(super) fn update(&mut self, mut rows: Vec<Row>) -> Option<String> {
        rows.sort();
        rows.dedup_by(|next, run| run.absorbs(next));
        let rows: BTreeSet<_> = rows.into_iter().collect();
        let cells: Vec<_> = match self.shown.replace(rows.clone()) {
            Some(before) if before == rows => return None,
            Some(before) if rows.len() > LONGEST_REPRINT => {
                let place = |row: &Row| (row.protocol, row.address, row.first, row.owner.clone());
                let places: BTreeSet<_> = rows.iter().map(place).collect();
                let gone = before.iter().filter(|row| !places.contains(&place(row)));
                let gone = gone.map(|row| Row { state: "closed".into(), ..row.clone() }.cells());
                gone.chain(rows.difference(&before).map(Row::cells)).collect()
            }
            _ if rows.is_empty() => return Some("No ports are mapped.\n\n".into()),
            _ => rows.iter().map(Row::cells).collect(),
        };
        Some(output::table("", &["LISTENING ON", "PROTOCOL", "FOR", "BACKENDS", "STATE"], cells) + "\n")
    }
}

#[cfg(test)]
mod tests {
    use moorlb_net::{Frontend, Port};

    use super::*;

    fn rows(ports: impl IntoIterator<Item = u16>) -> Vec<Row> {
        let mapping = |number| Mapping {
            owner: "config".into(),
            frontend: Frontend { address: [0, 0, 0, 0].into(), port: Port { protocol: Protocol::Tcp, number } },
            targets: vec![SocketAddr::from(([192, 0, 2, 1], number)).into()],
            allowed: None,
            options: Default::default(),
        };
        ports.into_iter().map(|number| Row::new(&mapping(number), &Binding::Open, None)).collect()
    }

    #[test]
    fn runs_of_ports_share_a_row_and_an_unchanged_table_is_not_repeated() {
        let mut table = Table::default();
        let expected = "\
LISTENING ON    PROTOCOL   FOR      BACKENDS    STATE
0.0.0.0:80-82   TCP        config   192.0.2.1   open
0.0.0.0:443     TCP        config   192.0.2.1   open\n\n";
        assert_eq!(table.update(rows([443, 81, 80, 82])).unwrap(), expected);
        assert_eq!(table.update(rows([80, 81, 82, 443])), None);
    }

    #[test]
    fn a_long_table_shows_only_what_changed() {
        let mut table = Table::default();
        table.update(rows((2..200).step_by(2)));
        let text = table.update(rows((4..202).step_by(2))).unwrap();
        let lines: Vec<_> = text.trim_end().lines().collect();
        assert!(matches!(lines[..], [_, gone, new] if gone.ends_with("closed") && new.contains(":200 ")), "{text}");
    }
}
