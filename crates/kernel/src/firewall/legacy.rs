//! The table `filter` of legacy iptables. A rule's handle is its offset.
//!
//! The kernel only replaces a table whole, so an edit copies all other rules byte for byte, as iptables does.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::time::Duration;

use moorlb_net::Family;
use moorlb_net::firewall::{Action, Backend, BaseChain, Edit, FILTER, Field, Hook, Match, Rule, Table, number};
use moorlb_net::mark::Mark;

use super::KUBE_PROXY_CANARY;
use super::matches::{self, u16_at, u32_at};
use super::sockopt::{Blob, Counter, Handle};
use crate::nft::message::text;

/// Every program that replaces a table holds it meanwhile.
const LOCK: &str = "/run/xtables.lock";
const LOCK_TRIES: u32 = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(10);
/// By hook number.
const BASE_CHAINS: [(usize, &str); 3] = [(1, "INPUT"), (2, "FORWARD"), (3, "OUTPUT")];
/// Of a match or a target: its size, name and revision.
const EXTENSION_HEADER: usize = 32;
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

/// Where `ipt_entry` and `ip6t_entry` differ.
struct Layout {
    address: usize,
    flags: usize,
    goto_flag: u8,
    target_offset: usize,
    matches: usize,
}

struct Entry<'a> {
    offset: usize,
    bytes: &'a [u8],
    /// Where in `bytes` the target begins.
    target: usize,
}

pub(super) fn is_in_use(family: Family) -> bool {
    exists(family, FILTER)
}

fn exists(family: Family, table: &str) -> bool {
    let list = if family == Family::V4 { "ip_tables_names" } else { "ip6_tables_names" };
    fs::read_to_string(format!("/proc/thread-self/net/{list}")).unwrap_or_default().lines().any(|name| name == table)
}

pub(super) fn read(family: Family) -> io::Result<Option<Table>> {
    if !is_in_use(family) {
        return Ok(None);
    }
    let mut table = decode(family, &Handle::open(family, FILTER)?.read()?);
    if exists(family, "mangle") {
        let mangle = Handle::open(family, "mangle")?.read()?;
        let entries = Layout::of(family).entries(&mangle.entries);
        table.has_kube_proxy =
            entries.iter().any(|entry| entry.chain_name().is_some_and(|name| name == KUBE_PROXY_CANARY));
    }
    Ok(Some(table))
}

pub(super) fn apply(table: &Table, edit: &Edit) -> io::Result<()> {
    let _lock = lock()?;
    let handle = Handle::open(table.family, FILTER)?;
    let old = handle.read()?;
    if decode(table.family, &old).chains != table.chains {
        return Ok(());
    }
    let layout = Layout::of(table.family);
    let (offset, added) = match edit {
        Edit::Insert { before: Some(offset), mark, .. } => (Some(*offset as usize), layout.own_rule(*mark)),
        Edit::Insert { chain, mark, .. } => {
            let hook = BASE_CHAINS.iter().find(|(_, name)| name == chain);
            (hook.map(|(hook, _)| old.policies[*hook] as usize), layout.own_rule(*mark))
        }
        Edit::Delete { handle, .. } => (Some(*handle as usize), Vec::new()),
    };
    let entries = layout.entries(&old.entries);
    let index = entries.iter().position(|entry| Some(entry.offset) == offset).ok_or(io::ErrorKind::NotFound)?;
    let mut counters = handle.replace(old.count, &splice(&old, &entries, &entries[index], &added))?;
    if added.is_empty() {
        counters.remove(index);
    } else {
        counters.insert(index, Counter::default());
    }
    handle.add_counters(&counters)
}

/// Without the file no iptables has run here, or the container does not see it.
fn lock() -> io::Result<Option<File>> {
    let Ok(file) = File::open(LOCK) else { return Ok(None) };
    for _ in 0..LOCK_TRIES {
        if file.try_lock().is_ok() {
            return Ok(Some(file));
        }
        std::thread::sleep(LOCK_PAUSE);
    }
    Err(io::Error::other(format!("another program holds {LOCK}")))
}

/// Puts `added` before the entry `at`. With nothing to add, it takes that entry out.
fn splice(old: &Blob, entries: &[Entry<'_>], at: &Entry<'_>, added: &[u8]) -> Blob {
    let removed = if added.is_empty() { at.bytes.len() } else { 0 };
    let shifted = |offset: u32| (offset as usize + added.len() - removed) as u32;
    // What led to that place leads to whatever is there now. Only a policy stays with its entry.
    let moved = |offset: u32| if offset as usize > at.offset { shifted(offset) } else { offset };
    let mut new = old.clone();
    for entry in entries {
        if let Some(jump) = entry.verdict().and_then(|verdict| u32::try_from(verdict).ok()) {
            let place = entry.offset + entry.target + EXTENSION_HEADER;
            new.entries[place..place + 4].copy_from_slice(&moved(jump).to_ne_bytes());
        }
    }
    new.entries.splice(at.offset..at.offset + removed, added.iter().copied());
    new.count = if added.is_empty() { old.count - 1 } else { old.count + 1 };
    for (hook, _) in BASE_CHAINS {
        new.starts[hook] = moved(old.starts[hook]);
        if old.policies[hook] as usize >= at.offset {
            new.policies[hook] = shifted(old.policies[hook]);
        }
    }
    new
}

pub(super) fn decode(family: Family, blob: &Blob) -> Table {
    let layout = Layout::of(family);
    let entries = layout.entries(&blob.entries);
    let mut starts: BTreeMap<_, _> =
        entries.iter().filter_map(|entry| Some((entry.end(), entry.chain_name()?))).collect();
    starts.extend(BASE_CHAINS.map(|(hook, name)| (blob.starts[hook] as usize, name.to_owned())));
    let mut chains: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for entry in entries.iter().filter(|entry| entry.chain_name().is_none()) {
        if let Some((_, chain)) = starts.range(..=entry.offset).next_back() {
            chains.entry(chain.clone()).or_default().push(layout.rule(entry, &starts));
        }
    }
    // A chain's last entry is its policy, or the return from it.
    let policies: BTreeMap<_, _> = chains.iter_mut().map(|(name, rules)| (name.clone(), rules.pop())).collect();
    let base_chains = [("INPUT", Hook::Input), ("FORWARD", Hook::Forward)].map(|(name, hook)| {
        let drops_by_policy = matches!(policies.get(name), Some(Some(Rule { action: Action::Drop, .. })));
        BaseChain { name: name.to_owned(), hook, drops_by_policy }
    });
    let (backend, name) = (Backend::IptablesLegacy, FILTER.to_owned());
    Table { family, backend, name, base_chains: base_chains.into(), chains, has_kube_proxy: false }
}

impl Layout {
    fn of(family: Family) -> Self {
        match family {
            Family::V4 => Self { address: 4, flags: 82, goto_flag: 2, target_offset: 88, matches: 112 },
            Family::V6 => Self { address: 16, flags: 131, goto_flag: 4, target_offset: 140, matches: 168 },
        }
    }

    fn entries<'a>(&self, blob: &'a [u8]) -> Vec<Entry<'a>> {
        let at = |offset: usize| {
            let rest = blob.get(offset..)?;
            let target = usize::from(u16_at(rest, self.target_offset)?);
            let bytes = rest.get(..usize::from(u16_at(rest, self.target_offset + 2)?))?;
            (self.matches <= target && target + EXTENSION_HEADER <= bytes.len()).then_some(Entry {
                offset,
                bytes,
                target,
            })
        };
        std::iter::successors(at(0), |entry| at(entry.end())).collect()
    }

    fn rule(&self, entry: &Entry<'_>, starts: &BTreeMap<usize, String>) -> Rule {
        let mut rule = Rule { handle: entry.offset as u64, matches: self.header(entry.bytes), ..Rule::default() };
        let mut rest = &entry.bytes[self.matches..entry.target];
        while let Some((one, more)) = u16_at(rest, 0).and_then(|size| rest.split_at_checked(size.into())) {
            let Some((header, data)) = one.split_first_chunk::<EXTENSION_HEADER>() else { break };
            matches::add_match(&mut rule, &extension_name(header), header[EXTENSION_HEADER - 1].into(), data);
            rest = more;
        }
        rule.action = match entry.verdict() {
            None => matches::target(&extension_name(&entry.bytes[entry.target..])),
            Some(DROP) => Action::Drop,
            Some(ACCEPT) => Action::Accept,
            Some(RETURN) => Action::Return,
            Some(jump) if jump as usize == entry.end() => Action::Continue,
            Some(jump) => match starts.get(&(jump as usize)).cloned() {
                Some(chain) if entry.bytes[self.flags] & self.goto_flag != 0 => Action::Goto(chain),
                Some(chain) => Action::Jump(chain),
                None => Action::Unknown,
            },
        };
        rule
    }

    /// The matches in `ipt_ip` or `ip6t_ip6`: two addresses and their masks, two links and theirs, and the protocol.
    fn header(&self, bytes: &[u8]) -> Vec<Match> {
        let (flags, inverted) = (bytes[self.flags], bytes[self.flags + 1]);
        let links = 4 * self.address;
        let mut matches = Vec::new();
        for (field, offset, width, inversion) in [
            (Field::Source, 0, self.address, 0x08),
            (Field::Destination, self.address, self.address, 0x10),
            (Field::InName, links, 16, 0x01),
            (Field::OutName, links + 16, 16, 0x02),
        ] {
            let (value, mask) = (number(&bytes[offset..], width), number(&bytes[offset + 2 * width..], width));
            matches.extend((mask != 0).then(|| Match::equal(field, value & mask, mask, inverted & inversion != 0)));
        }
        let protocol = u16_at(bytes, links + 64).filter(|number| *number != 0);
        matches.extend(protocol.map(|one| Match::equal(Field::Protocol, one.into(), 0xff, inverted & 0x40 != 0)));
        // The flag below that for goto is IPv4's for fragments, and IPv6's for the traffic class.
        matches.extend((flags & self.goto_flag >> 1 != 0).then_some(Match::UNKNOWN));
        matches
    }

    fn own_rule(&self, mark: Mark) -> Vec<u8> {
        let mut bytes = vec![0; self.matches];
        bytes.extend(matches::of_own_rule(mark).into_iter().flat_map(extension));
        let target = bytes.len() as u16;
        bytes.extend(extension(("", 0, [ACCEPT, 0].map(i32::to_ne_bytes).concat())));
        let offsets = [target, bytes.len() as u16].map(u16::to_ne_bytes).concat();
        bytes[self.target_offset..self.target_offset + 4].copy_from_slice(&offsets);
        bytes
    }
}

impl Entry<'_> {
    fn end(&self) -> usize {
        self.offset + self.bytes.len()
    }

    /// Of the standard target, which has no name: a verdict if negative, or else an offset to go to.
    fn verdict(&self) -> Option<i32> {
        let target = &self.bytes[self.target..];
        u32_at(target, EXTENSION_HEADER).map(u32::cast_signed).filter(|_| extension_name(target).is_empty())
    }

    /// Of the chain that begins after this entry.
    fn chain_name(&self) -> Option<String> {
        let target = &self.bytes[self.target..];
        (extension_name(target) == "ERROR").then(|| text(&target[EXTENSION_HEADER..]))
    }
}

fn extension_name(header: &[u8]) -> String {
    text(&header[2..EXTENSION_HEADER - 1])
}

fn extension((name, revision, data): matches::Extension) -> Vec<u8> {
    let mut header = [&((EXTENSION_HEADER + data.len()) as u16).to_ne_bytes(), name.as_bytes()].concat();
    header.resize(EXTENSION_HEADER - 1, 0);
    [header, vec![revision], data].concat()
}
