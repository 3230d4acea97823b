//! Reads the parts of the host's set-up that decide whether forwarding works. Changes nothing.

use std::path::Path;
use std::process::Command;
use std::{fs, io};

use moorlb_net::Family;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, HookNumber, InetHookNumber, NfTablesMessage,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use netlink_sys::protocols::NETLINK_NETFILTER;
use rustix::thread::{CapabilitySet, capabilities};

use crate::netlink::Netlink;

const NF_DROP: u32 = 0;

/// A chain on the forward hook whose policy is to drop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DroppingChain {
    Nftables {
        family: &'static str,
        table: String,
        chain: String,
    },
    /// FORWARD in the filter table of this legacy program.
    Legacy {
        program: &'static str,
    },
}

/// The names of the capabilities that an agent needs and this process lacks.
pub fn missing_capabilities() -> Vec<&'static str> {
    let effective = capabilities(None).map_or(CapabilitySet::all(), |sets| sets.effective);
    let needed = [(CapabilitySet::NET_ADMIN, "NET_ADMIN"), (CapabilitySet::NET_RAW, "NET_RAW")];
    needed.into_iter().filter(|(bit, _)| !effective.contains(*bit)).map(|(_, name)| name).collect()
}

pub fn has_family(family: Family) -> bool {
    family == Family::V4 || Path::new("/proc/sys/net/ipv6").exists()
}

/// The sysctl that turns a family's forwarding on, if it is off.
pub fn forwarding_off(family: Family) -> Option<&'static str> {
    let name = if family == Family::V4 { "net.ipv4.ip_forward" } else { "net.ipv6.conf.all.forwarding" };
    (sysctl(name)? == "0").then_some(name)
}

pub fn sysctl(name: &str) -> Option<String> {
    Some(fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/"))).ok()?.trim().to_owned())
}

/// The names of the links in a table such as /proc/net/dev or /proc/net/wireless.
pub fn links_in(table: &str) -> Vec<String> {
    let text = fs::read_to_string(Path::new("/proc/thread-self/net").join(table)).unwrap_or_default();
    text.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().to_owned())).collect()
}

pub fn dropping_nftables_chains() -> io::Result<Vec<DroppingChain>> {
    let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    let request = NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0), request);
    let mut found = Vec::new();
    Netlink::open(NETLINK_NETFILTER)?.dump(request, |message| found.extend(dropping(message)))?;
    Ok(found)
}

fn dropping(message: NetfilterMessage) -> Option<DroppingChain> {
    let family = match message.header.family {
        NetfilterProtoFamily::IPv4 => "ip",
        NetfilterProtoFamily::IPv6 => "ip6",
        NetfilterProtoFamily::Inet => "inet",
        _ => return None,
    };
    let NetfilterMessageInner::NfTables(NfTablesMessage::NewChain(chain)) = message.inner else { return None };
    let (mut table, mut name) = (None, None);
    let (mut forwards, mut drops) = (false, false);
    for attribute in chain.attributes {
        match attribute {
            ChainAttribute::Table(text) => table = Some(text),
            ChainAttribute::Name(text) => name = Some(text),
            ChainAttribute::Policy(policy) => drops = policy == NF_DROP,
            ChainAttribute::Hook(hook) => {
                forwards = hook.contains(&Hook::Number(HookNumber::Inet(InetHookNumber::Forward)));
            }
            _ => {}
        }
    }
    (forwards && drops).then_some(DroppingChain::Nftables { family, table: table?, chain: name? })
}

/// Finds nothing where the legacy programs are not installed.
pub fn dropping_legacy_chains() -> Vec<DroppingChain> {
    let backends = [("ip_tables_names", "iptables-legacy"), ("ip6_tables_names", "ip6tables-legacy")];
    let drops = |(tables, program): &(&str, &str)| {
        // Listing a table that is not there would create it.
        let tables = fs::read_to_string(Path::new("/proc/thread-self/net").join(tables)).unwrap_or_default();
        tables.lines().any(|table| table == "filter")
            && Command::new(program)
                .args(["-S", "FORWARD"])
                .output()
                .is_ok_and(|o| o.stdout.starts_with(b"-P FORWARD DROP"))
    };
    backends.into_iter().filter(drops).map(|(_, program)| DroppingChain::Legacy { program }).collect()
}
