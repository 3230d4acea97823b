//! The three proxies, each set up as its manual advises for the job.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use moorlb_lab::{Daemon, Lab, tool};

use super::load::{BACKEND, BULK_PORT, REQUEST, REQUEST_PORT, RESPONSE, SINGLE_PORT};

const PORTS: [u16; 3] = [SINGLE_PORT, REQUEST_PORT, BULK_PORT];

#[derive(Clone, Copy, Debug)]
pub(super) enum Product {
    MoorLb,
    Nginx,
    HaProxy,
}

pub(super) struct Setup<'lab> {
    pub(super) lab: &'lab Lab,
    pub(super) threads: usize,
    pub(super) connections: usize,
}

/// A running proxy. Dropping it ends it.
pub(super) struct Proxy {
    pub(super) product: Product,
    pub(super) address: Ipv4Addr,
    pub(super) ready_ms: f64,
    daemon: Daemon,
}

impl Product {
    pub(super) const ALL: [Self; 3] = [Self::MoorLb, Self::Nginx, Self::HaProxy];
}

impl Setup<'_> {
    pub(super) fn start(&self, product: Product) -> Proxy {
        let address = Ipv4Addr::new(127, 0, 1, 1 + product as u8);
        let command = match product {
            Product::MoorLb => self.moorlb(address),
            Product::Nginx => self.nginx(address),
            Product::HaProxy => self.haproxy(address),
        };
        let host = self.lab.client();
        host.enter(|| {
            super::pin(0..self.threads);
            let start = Instant::now();
            let daemon = host.spawn(&format!("{product:?}"), command);
            while let Err(error) = first_answer(address) {
                assert!(start.elapsed().as_secs() < 20, "{product:?} never answered: {error}\n{}", daemon.log_tail(20));
                thread::sleep(Duration::from_millis(1));
            }
            Proxy { product, address, ready_ms: start.elapsed().as_secs_f64() * 1e3, daemon }
        })
    }

    fn moorlb(&self, address: Ipv4Addr) -> Command {
        let ports = PORTS.map(|port| format!("  {port}.tcp: [{BACKEND}]\n")).concat();
        let mut command = self.lab.client().command(self.lab.binary());
        command.args(["edge", "--config"]).arg(self.lab.write("values.yaml", format!("ports:\n{ports}")));
        command.args(["--listen", &address.to_string(), "--threads", &self.threads.to_string()]);
        command
    }

    fn nginx(&self, address: Ipv4Addr) -> Command {
        let server = |port| {
            let tuning = if port == BULK_PORT { "proxy_buffer_size 256k;" } else { "" };
            format!("server {{ listen {address}:{port} reuseport; proxy_pass {BACKEND}:{port}; {tuning} }}\n")
        };
        let config = format!(
            "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
             daemon off; pid nginx.pid; worker_processes {};
             events {{ worker_connections {}; }}
             stream {{ {} }}",
            self.threads,
            // A quarter more, because the kernel does not share the clients out evenly.
            2 * self.connections.min(self.connections * 5 / 4 / self.threads) + 32,
            PORTS.map(server).concat(),
        );
        let mut command = self.lab.client().command(tool("nginx"));
        command.args(["-e", "stderr", "-p"]).arg(self.lab.dir()).arg("-c").arg(self.lab.write("nginx.conf", config));
        command
    }

    fn haproxy(&self, address: Ipv4Addr) -> Command {
        let section = |port| {
            let tuning = if port == BULK_PORT { "splice-response" } else { "tcp-smart-connect" };
            format!("listen p{port}\n bind {address}:{port}\n option {tuning}\n server s {BACKEND}:{port}\n")
        };
        let config = format!(
            "global\n nbthread {}\n maxconn {}\n maxpipes 32\n tune.pipesize 1048576\n\
             defaults\n mode tcp\n timeout connect 2s\n timeout client 10m\n timeout server 10m\n{}",
            self.threads,
            self.connections,
            PORTS.map(section).concat(),
        );
        let mut command = self.lab.client().command(tool("haproxy"));
        command.args(["-db", "-f"]).arg(self.lab.write("haproxy.cfg", config));
        command
    }
}

impl Proxy {
    pub(super) fn cpu_time(&self) -> Duration {
        self.processes().map(moorlb_lab::cpu_time_of).sum()
    }

    /// The proportional set size, which counts the pages that nginx's processes share only once.
    pub(super) fn memory_mib(&self) -> f64 {
        let kib = |pid| {
            let summary = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
            summary.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse::<f64>().ok())
        };
        self.processes().map(|pid| kib(pid).expect("it runs")).sum::<f64>() / 1024.0
    }

    fn processes(&self) -> impl Iterator<Item = u32> {
        let group = self.daemon.pid();
        let pids = fs::read_dir("/proc").expect("/proc is there").flatten();
        pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(move |pid| {
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            stat.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(2)?.parse().ok()) == Some(group)
        })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.daemon.stop();
    }
}

fn first_answer(proxy: Ipv4Addr) -> io::Result<()> {
    let mut stream = TcpStream::connect((proxy, SINGLE_PORT))?;
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.write_all(&REQUEST)?;
    stream.read_exact(&mut RESPONSE.clone())
}
