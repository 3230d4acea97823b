//! Real kube-proxy as a contender, at its best.

use moorlb_lab::{Daemon, KubeProxy, Lab, tool};

/// With the legacy iptables backend, which loads 5,000 Services in seconds where the other takes minutes.
pub(crate) fn start(lab: &Lab, node: usize, mode: KubeProxy) -> Daemon {
    let programs = lab.dir().join(format!("programs-{node}"));
    std::fs::create_dir(&programs).expect("the lab's directory is writable");
    let iptables = ["iptables", "ip6tables"].map(|name| ["", "-save", "-restore"].map(|verb| format!("{name}{verb}")));
    let links = iptables.into_iter().flatten().map(|name| (name, tool("xtables-legacy-multi")));
    for (name, program) in links.chain([("nft".to_owned(), tool("nft"))]) {
        std::os::unix::fs::symlink(program, programs.join(name)).expect("the lab's directory is writable");
    }
    let mut command = lab.node(node).kube_proxy_command(mode, lab.admin_kubeconfig()).expect("a mode is given");
    command.env("PATH", programs);
    lab.node(node).spawn("kube-proxy", command)
}
