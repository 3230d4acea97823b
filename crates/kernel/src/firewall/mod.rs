//! Reads the host's own firewall, and adds or deletes MoorLB's one rule in it.
//!
//! No iptables program is run. One in an image can be of another version than the host's, and the versions misread
//! each other's rules: 1.8.8 writes a mark match that 1.8.7 leaves out when it saves the rule, which then accepts
//! everything. The rule here is made of x_tables matches, which every version of both modes reads.

mod expressions;
#[cfg(test)]
mod fuzz;
mod legacy;
mod matches;
mod nftables;
mod sockopt;
#[cfg(test)]
mod tests;

use std::io;

use moorlb_net::Family;
use moorlb_net::firewall::{Backend, Edit, Table};

use crate::{host, nft};

/// The chain by which kube-proxy, in iptables mode, notices a flush. It has one in the table `mangle`.
const KUBE_PROXY_CANARY: &str = "KUBE-PROXY-CANARY";
const READINGS: usize = 3;

/// The tables that filter what comes in or is forwarded, other than MoorLB's. Reading creates none.
pub fn read() -> io::Result<Vec<Table>> {
    // A change meanwhile can hide rules from a dump, and makes a legacy table's reading fail.
    for _ in 1..READINGS {
        let before = nft::generation()?;
        match read_once() {
            Ok(tables) if nft::generation()? == before => return Ok(tables),
            _ => {}
        }
    }
    read_once()
}

fn read_once() -> io::Result<Vec<Table>> {
    let mut tables = Vec::new();
    for family in Family::BOTH.into_iter().filter(|family| host::has_family(*family)) {
        tables.extend(nftables::read(family)?);
        tables.extend(legacy::read(family)?);
    }
    Ok(tables)
}

/// Whether there are legacy tables, whose changes nothing announces.
pub fn has_legacy_tables() -> bool {
    Family::BOTH.into_iter().any(legacy::is_in_use)
}

/// Does nothing, or fails, if the table has changed in a way that matters. Read it again afterwards.
pub fn apply(table: &Table, edit: &Edit) -> io::Result<()> {
    match table.backend {
        Backend::IptablesLegacy => legacy::apply(table, edit),
        Backend::IptablesNft | Backend::Nftables(_) => nftables::apply(table, edit),
    }
}

/// Deletes every copy of MoorLB's rule.
pub fn remove() -> io::Result<()> {
    const MOST_TRIES: usize = 64;
    let mut outcome = Ok(());
    for _ in 0..MOST_TRIES {
        let tables = read()?;
        let found = tables.iter().find_map(|table| Some((table, table.own_rules().next()?)));
        let Some((table, (chain, _, rule))) = found else { return Ok(()) };
        outcome = apply(table, &Edit::Delete { chain: chain.to_owned(), handle: rule.handle });
    }
    outcome.and(Err(io::Error::other("MoorLB's rule in the FORWARD chain keeps coming back")))
}
