//! Tables in nftables, whether nft or iptables wrote them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use moorlb_net::Family;
use moorlb_net::firewall::{Action, Backend, BaseChain, COMMENT, Edit, FILTER, Hook, Rule, Table};

use super::expressions::{self, Decoder, Element};
use super::{KUBE_PROXY_CANARY, matches};
use crate::nft::message::{Attributes, Message, attribute, name, nested, protocol_family};
use crate::nft::{self, TABLE};

const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_HANDLE: u16 = 3;
pub(super) const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_POSITION: u16 = 6;
const NFTA_RULE_USERDATA: u16 = 7;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFT_TABLE_F_DORMANT: u32 = 1;
const INET: u8 = libc::NFPROTO_INET as u8;

pub(super) fn read(family: Family) -> io::Result<Vec<Table>> {
    let own = (protocol_family(family), if family == Family::V4 { "ip" } else { "ip6" });
    let mut tables = Vec::new();
    for (number, keyword) in [own, (INET, "inet")] {
        let (found, has_canary) = base_chains(number)?;
        for (name, base_chains) in found {
            let backend = Backend::Nftables(keyword);
            let has_kube_proxy = has_canary && name == FILTER;
            let mut table = Table { family, backend, name, base_chains, chains: BTreeMap::new(), has_kube_proxy };
            read_rules(&mut table, number)?;
            tables.push(table);
        }
    }
    Ok(tables)
}

/// Those that filter, by table; and whether kube-proxy's canary is there.
fn base_chains(family: u8) -> io::Result<(BTreeMap<String, Vec<BaseChain>>, bool)> {
    let mut active = BTreeSet::new();
    Message::new(libc::NFT_MSG_GETTABLE, family, &[]).dump(|table| {
        let is_dormant = table.u32(NFTA_TABLE_FLAGS).is_some_and(|flags| flags & NFT_TABLE_F_DORMANT != 0);
        active.extend(Some(table.text(NFTA_TABLE_NAME)).filter(|name| !is_dormant && name != TABLE));
    })?;
    let mut found: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut has_canary = false;
    if !active.is_empty() {
        Message::new(libc::NFT_MSG_GETCHAIN, family, &[]).dump(|chain| {
            let (table, name) = (chain.text(NFTA_CHAIN_TABLE), chain.text(NFTA_CHAIN_NAME));
            has_canary |= name == KUBE_PROXY_CANARY && table == "mangle";
            let hook = match chain.get(NFTA_CHAIN_HOOK).u32(NFTA_HOOK_HOOKNUM).map(u32::cast_signed) {
                Some(libc::NF_INET_LOCAL_IN) => Hook::Input,
                Some(libc::NF_INET_FORWARD) => Hook::Forward,
                _ => return,
            };
            if active.contains(&table) && chain.text(NFTA_CHAIN_TYPE) == "filter" {
                let drops_by_policy = chain.u32(NFTA_CHAIN_POLICY) == Some(libc::NF_DROP as u32);
                found.entry(table).or_default().push(BaseChain { name, hook, drops_by_policy });
            }
        })?;
    }
    Ok((found, has_canary))
}

/// iptables' table is read whole, since MoorLB's rule may be anywhere in it. Others can have a chain for each Service.
fn read_rules(table: &mut Table, family: u8) -> io::Result<()> {
    let Table { name: table_name, chains, .. } = table;
    let set = |set: &str| elements(family, table_name, set);
    let mut decoder = Decoder { family: table.family, set: &set, is_native: false };
    let is_iptables = *table_name == FILTER && family != INET;
    let bases = table.base_chains.iter().map(|chain| Some(chain.name.clone()));
    let mut unread: Vec<_> = if is_iptables { vec![None] } else { bases.collect() };
    while let Some(chain) = unread.pop() {
        let mut filter = vec![name(NFTA_RULE_TABLE, table_name)];
        if let Some(chain) = chain {
            if chains.contains_key(&chain) {
                continue;
            }
            filter.push(name(NFTA_RULE_CHAIN, &chain));
            chains.insert(chain, Vec::new());
        }
        Message::new(libc::NFT_MSG_GETRULE, family, &filter).dump(|message| {
            let rules = decoder.rules(begin_rule(message), message.get(NFTA_RULE_EXPRESSIONS));
            for rule in rules.iter().filter(|_| !is_iptables) {
                if let Action::Jump(next) | Action::Goto(next) = &rule.action {
                    unread.push(Some(next.clone()));
                }
            }
            chains.entry(message.text(NFTA_RULE_CHAIN)).or_default().extend(rules);
        })?;
    }
    let has_its_names = table.base_chains.iter().all(|chain| ["INPUT", "FORWARD"].contains(&chain.name.as_str()));
    if is_iptables && has_its_names && !decoder.is_native {
        table.backend = Backend::IptablesNft;
    }
    Ok(())
}

fn begin_rule(message: Attributes<'_>) -> Rule {
    // A program that saves and restores the rule may move its comment here.
    let notes = message.get(NFTA_RULE_USERDATA).0;
    let is_own = notes.windows(COMMENT.len()).any(|text| text == COMMENT.as_bytes());
    Rule { handle: message.u64(NFTA_RULE_HANDLE).unwrap_or(0), is_own, ..Rule::default() }
}

/// `None` also for a set with a wildcard element, which has no key.
fn elements(family: u8, table: &str, set: &str) -> Option<Vec<Element>> {
    let mut elements = Vec::new();
    let read = nft::each_element(family, table, set, |element| {
        let flags = element.u32(NFTA_SET_ELEM_FLAGS).unwrap_or(0);
        elements.push(Element {
            key: element.data(NFTA_SET_ELEM_KEY).to_vec(),
            ends_interval: flags & libc::NFT_SET_ELEM_INTERVAL_END as u32 != 0,
            action: expressions::verdict(element.get(NFTA_SET_ELEM_DATA)),
        });
    });
    (read.is_ok() && elements.iter().all(|element| !element.key.is_empty())).then_some(elements)
}

pub(super) fn apply(table: &Table, edit: &Edit) -> io::Result<()> {
    let family = if table.backend == Backend::Nftables("inet") { INET } else { protocol_family(table.family) };
    let (Edit::Insert { chain, .. } | Edit::Delete { chain, .. }) = edit;
    let mut attributes = vec![name(NFTA_RULE_TABLE, &table.name), name(NFTA_RULE_CHAIN, chain)];
    match edit {
        Edit::Insert { before, mark, .. } => {
            let mut expressions = matches::of_own_rule(*mark).map(x_tables_match).to_vec();
            expressions.extend([expression("counter", &[]), accept()]);
            attributes.push(nested(NFTA_RULE_EXPRESSIONS, &expressions));
            attributes.extend(before.map(|handle| attribute(NFTA_RULE_POSITION, &handle.to_be_bytes())));
            let flags = libc::NLM_F_CREATE | if before.is_none() { libc::NLM_F_APPEND } else { 0 };
            Message::new(libc::NFT_MSG_NEWRULE, family, &attributes).commit(flags as u16)
        }
        Edit::Delete { handle, .. } => {
            attributes.push(attribute(NFTA_RULE_HANDLE, &handle.to_be_bytes()));
            Message::new(libc::NFT_MSG_DELRULE, family, &attributes).commit(0)
        }
    }
}

fn expression(kind: &str, data: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[name(1, kind), nested(2, data)])
}

fn x_tables_match((kind, revision, data): matches::Extension) -> Vec<u8> {
    expression("match", &[name(1, kind), attribute(2, &u32::from(revision).to_be_bytes()), attribute(3, &data)])
}

fn accept() -> Vec<u8> {
    let verdict = nested(2, &[attribute(1, &libc::NF_ACCEPT.to_be_bytes())]);
    expression("immediate", &[attribute(1, &libc::NFT_REG_VERDICT.to_be_bytes()), nested(2, &[verdict])])
}
