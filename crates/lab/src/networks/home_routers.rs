//! What a home router runs: a DHCP server, and router advertisements.

use std::net::IpAddr;
use std::path::PathBuf;

use serde_json::json;

use crate::{Daemon, Lab, Must, tool};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DhcpProgram {
    Dnsmasq,
    Kea,
}

/// A DHCP server on the router. Dropping it stops it.
pub struct DhcpServer<'a> {
    lab: &'a Lab,
    program: DhcpProgram,
    /// The first and last host number of its range.
    range: (u8, u8),
    leases: PathBuf,
    daemon: Option<Daemon>,
}

/// A lease as the server lists it.
#[derive(Clone, Debug, PartialEq)]
pub struct DhcpLease {
    pub address: IpAddr,
    pub mac: String,
    pub name: String,
    /// Unix seconds.
    pub expires: i64,
}

/// Router advertisements on the nodes' LAN. Dropping it withdraws the prefix.
pub struct Advertiser(pub Daemon);

impl Lab {
    /// Its clients renew every 3 s. Kea's leases last [`DhcpServer::KEA_SECONDS`], and dnsmasq's its least, 2 minutes.
    pub fn dhcp_server(&self, program: DhcpProgram, first: u8, last: u8) -> DhcpServer<'_> {
        let leases = self.dir().join(format!("leases-{first}"));
        let mut server = DhcpServer { lab: self, program, range: (first, last), leases, daemon: None };
        server.start(None);
        server
    }

    /// Has radvd announce `prefix`, which ends in `::`, and has the router and the nodes use it.
    pub fn advertise(&self, prefix: &str) -> Advertiser {
        self.nodes().iter().for_each(|node| node.sysctl("ipv6/conf/eth0/accept_ra", "2"));
        self.router().ip(&format!("address replace {prefix}1/64 dev eth0 nodad"));
        let config = format!(
            "interface eth0 {{ AdvSendAdvert on; MinRtrAdvInterval 3; MaxRtrAdvInterval 4; AdvDefaultLifetime 0;
                prefix {prefix}/64 {{ DeprecatePrefix on; }}; }};"
        );
        let mut command = self.router().command(tool("radvd"));
        command.args(["--nodaemon", "--logmethod", "stderr", "--config"]).arg(self.write("radvd.conf", config));
        command.arg("--pidfile").arg(self.dir().join("radvd.pid"));
        Advertiser(self.router().spawn("radvd", command))
    }
}

impl DhcpServer<'_> {
    pub const KEA_SECONDS: u64 = 16;

    /// Starts it anew, with its leases and with this address reserved for this MAC.
    pub fn start(&mut self, reservation: Option<(&str, IpAddr)>) {
        self.stop();
        let (lab, router) = (self.lab, self.lab.router());
        let [first, last] = [self.range.0, self.range.1].map(|number| lab.lan().addresses(number).v4);
        let (command, ready) = match self.program {
            DhcpProgram::Dnsmasq => {
                let mut command = router.command(tool("dnsmasq"));
                command.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--interface=eth0"]);
                command.args([format!("--dhcp-range={first},{last},2m"), "--dhcp-option=option:T1,3".to_owned()]);
                command.arg(format!("--dhcp-leasefile={}", self.leases.display()));
                command.args(reservation.map(|(mac, address)| format!("--dhcp-host={mac},{address}")));
                (command, "IP range")
            }
            DhcpProgram::Kea => {
                let reserved = reservation.map(|(mac, address)| json!({"hw-address": mac, "ip-address": address}));
                let pools = [json!({"pool": format!("{first} - {last}")})];
                let config = json!({"Dhcp4": {
                    "interfaces-config": {"interfaces": ["eth0"]},
                    "lease-database": {"type": "memfile", "name": self.leases, "lfc-interval": 0},
                    "valid-lifetime": Self::KEA_SECONDS,
                    "renew-timer": 3,
                    "subnet4": [{"id": 1, "subnet": "192.0.2.0/24", "pools": pools, "reservations": reserved.as_slice()}],
                }});
                let mut command = router.command(tool("kea-dhcp4"));
                command.arg("-c").arg(lab.write("kea.json", config.to_string()));
                command
                    .envs(["KEA_PIDFILE_DIR", "KEA_LOCKFILE_DIR", "KEA_DHCP_DATA_DIR"].map(|name| (name, lab.dir())));
                (command, "DHCP4_STARTED")
            }
        };
        self.daemon.insert(router.spawn("dhcp", command)).wait_for_log(ready);
    }

    pub fn stop(&mut self) {
        self.daemon.take().iter().for_each(|daemon| _ = daemon.stop());
    }

    /// As a router does that keeps them in memory, and restarts.
    pub fn forget_leases(&mut self) {
        self.stop();
        std::fs::remove_file(&self.leases).must("remove the leases");
        self.start(None);
    }

    /// Since it last started.
    pub fn log(&self) -> String {
        self.daemon.as_ref().map(Daemon::log).unwrap_or_default()
    }

    /// The lease on this address, unless it has been released.
    pub fn lease(&self, address: IpAddr) -> Option<DhcpLease> {
        let text = std::fs::read_to_string(&self.leases).ok()?;
        // The separator, and the columns of the address, MAC, name and end. Kea only appends.
        let (separator, columns) =
            if self.program == DhcpProgram::Kea { (',', [0, 1, 8, 4]) } else { (' ', [2, 1, 3, 0]) };
        let mut rows = text.lines().rev().map(|line| line.split(separator).collect::<Vec<_>>());
        let row = rows.find(|row| row.get(columns[0]) == Some(&&*address.to_string()))?;
        let [_, mac, name, expires] = columns.map(|column| row.get(column).copied().unwrap_or_default());
        let lease = DhcpLease { address, mac: mac.to_owned(), name: name.to_owned(), expires: expires.parse().ok()? };
        Some(lease).filter(|_| self.program == DhcpProgram::Dnsmasq || row[3] != "0")
    }
}

impl Drop for DhcpServer<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Drop for Advertiser {
    fn drop(&mut self) {
        if self.0.is_running() {
            self.0.stop();
        }
    }
}
