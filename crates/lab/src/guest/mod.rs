//! A node that runs one of Debian's stock kernels under QEMU. See [`Builder::guest`](crate::Builder::guest).
//!
//! The node's namespace becomes the hypervisor. It joins the guest's cards to the LAN and to the bridge of the node's
//! pods, which stay namespaces of this machine. Commands for the node run in the guest, on this machine's files.

mod uplink;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

pub use uplink::Uplink;

use crate::sandbox::Sandbox;
use crate::{Host, KubeProxy, Link, tool};

/// Where `scripts/setup.sh` unpacks them.
const KERNELS: &str = "/var/cache/moorlb-lab/kernels";
const ARM64_ROOT: &str = "/var/cache/moorlb-lab/roots/arm64";

#[must_use]
#[derive(Debug, Clone)]
pub struct Guest {
    series: &'static str,
    arm64: bool,
    uplink: Uplink,
    pub(crate) ipv6: bool,
    pub(crate) kube_proxy: KubeProxy,
}

/// One network card.
struct Card {
    name: &'static str,
    model: &'static str,
    mac: String,
    /// In the hypervisor.
    bridge: &'static str,
}

impl Guest {
    /// `5.10`, `6.1`, `6.12` or `newest`.
    pub fn kernel(series: &'static str) -> Self {
        Self { series, arm64: false, uplink: Uplink::Virtio, ipv6: true, kube_proxy: KubeProxy::None }
    }

    /// Its user space is then a few of Debian's arm64 packages, without MoorLB or kube-proxy.
    pub fn arm64(self) -> Self {
        Self { arm64: true, ..self }
    }

    pub fn uplink(self, uplink: Uplink) -> Self {
        Self { uplink, ..self }
    }

    /// Starts the kernel with `ipv6.disable=1`. The Node object still names an IPv6 address.
    pub fn without_ipv6(self) -> Self {
        Self { ipv6: false, ..self }
    }

    /// The default is none, whatever the other nodes run.
    pub fn kube_proxy(self, kube_proxy: KubeProxy) -> Self {
        Self { kube_proxy, ..self }
    }

    /// Boots in `hypervisor`, whose `link` passes to the guest. The guest also has the idle card `spare` on the LAN.
    pub(crate) fn boot(&self, sandbox: &Arc<Sandbox>, hypervisor: &Host, link: &Link) -> Host {
        let cards = self.cards(link);
        sandbox.write("guest.sh", include_str!("guest.sh"));
        sandbox.write("guest/job.sh", include_str!("job.sh"));
        sandbox
            .write("guest/cards", cards.iter().map(|card| format!("{} {}\n", card.name, card.mac)).collect::<String>());
        wire(hypervisor, &cards);
        let qemu = hypervisor.spawn("qemu", self.qemu(hypervisor, &sandbox.dir, &cards));
        let guest = hypervisor.inside_guest(self.clone());
        qemu.wait_until("boots", || guest.try_sh("true").success());
        guest.sh(&self.uplink.script(link));
        guest.ip(&link.configuration());
        guest
    }

    fn cards(&self, link: &Link) -> Vec<Card> {
        let mut numbers = 2..;
        let mut card = |name, model, bridge| Card {
            name,
            model,
            bridge,
            mac: format!("02:00:00:09:00:{:02x}", numbers.next().unwrap_or(0)),
        };
        let (model, virtio) = (self.uplink.model(), Uplink::Virtio.model());
        let mut cards = vec![
            Card { mac: link.mac_text(), ..card("nic0", model, "lan") },
            card("spare", virtio, "lan"),
            card("cni0", virtio, "cni0"),
            card("jobs", virtio, "jobs"),
        ];
        cards.extend(matches!(self.uplink, Uplink::Bond(_)).then(|| card("nic1", model, "lan")));
        cards
    }

    fn qemu(&self, hypervisor: &Host, lab: &Path, cards: &[Card]) -> Command {
        let (arch, program, machine, console, root) = match self.arm64 {
            true => ("arm64", "qemu-system-aarch64", "-M virt -cpu cortex-a72", "ttyAMA0", ARM64_ROOT),
            false => ("amd64", "qemu-system-x86_64", "-cpu qemu64", "ttyS0", "/"),
        };
        let kernel = PathBuf::from(format!("{KERNELS}/{}-{arch}", self.series));
        assert!(kernel.is_dir(), "{} is missing: use `make test` or `make test-kernels`", kernel.display());
        let mut command = hypervisor.command(tool(program));
        // Emulation works wherever CI does. The kernel's options spare it the slowest parts of a start.
        command.args(machine.split(' ')).args("-accel tcg -m 1024 -nodefaults -display none -no-reboot".split(' '));
        command.args(["-serial", "stdio", "-device", "virtio-rng-pci"]);
        command.arg("-kernel").arg(kernel.join("vmlinuz")).arg("-initrd").arg(kernel.join("initrd"));
        command.arg("-append").arg(format!(
            "console={console} quiet panic=-1 mitigations=off cryptomgr.notests tsc=reliable no_timer_check \
             ipv6.disable={} lab={}",
            u8::from(!self.ipv6),
            lab.display()
        ));
        let share = |path: &Path, tag| format!("local,path={},mount_tag={tag},security_model=none", path.display());
        command.args(["-virtfs", &(share(Path::new(root), "root") + ",readonly=on,multidevs=remap")]);
        command.args(["-virtfs", &share(lab, "lab")]);
        for Card { name, model, mac, .. } in cards {
            command.args(["-netdev", &format!("tap,id={name},ifname=tap-{name},script=no,downscript=no,vhost=off")]);
            command.args(["-device", &format!("{model},netdev={name},mac={mac},romfile=")]);
        }
        command
    }
}

/// Leaves the namespace with nothing but switches, and an address from which to send the guest its jobs.
fn wire(hypervisor: &Host, cards: &[Card]) {
    hypervisor.sysctls(&[
        ("ipv6/conf/all/disable_ipv6", "1"),
        ("ipv6/conf/default/disable_ipv6", "1"),
        ("bridge/bridge-nf-call-iptables", "0"),
        ("bridge/bridge-nf-call-ip6tables", "0"),
    ]);
    let bridges = ["lan", "cni0", "jobs"].map(|name| format!("link add {name} up type bridge mcast_snooping 0\n"));
    // Without vnet_hdr, virtio has no offloads.
    let tap = |Card { name, bridge, .. }: &Card| {
        format!("tuntap add tap-{name} mode tap vnet_hdr\nlink set tap-{name} up master {bridge}\n")
    };
    hypervisor.ip(&format!(
        "{}{}address flush dev eth0
         link set eth0 address 02:00:00:09:00:ff master lan
         address add 203.0.113.1/30 dev jobs",
        bridges.concat(),
        cards.iter().map(tap).collect::<String>()
    ));
}

/// A command for the hypervisor that runs `command` in the guest. Its errors come with its output.
pub(crate) fn job(sandbox: &Sandbox, hypervisor: &Host, command: &Command, input: &str) -> Command {
    let quote = |word: &OsStr| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
    let name = format!("guest/job-{:08x}", rand::random::<u32>());
    let settings = command.get_envs().filter_map(|(key, value)| Some(format!("{}={}", key.display(), quote(value?))));
    let words = [command.get_program()].into_iter().chain(command.get_args()).map(quote);
    let script = format!(
        "export {}\nexec {} <{}\n",
        settings.collect::<Vec<_>>().join(" "),
        words.collect::<Vec<_>>().join(" "),
        sandbox.write(&format!("{name}.input"), input).display()
    );
    let mut job = hypervisor.command("bash");
    job.arg(sandbox.dir.join("guest/job.sh")).arg(sandbox.write(&name, script));
    job
}
