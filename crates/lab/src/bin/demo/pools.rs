//! A floating address from a pool, and what a client notices when its holder's cable is pulled.

use moorlb_lab::{Lab, eventually};

use crate::{show_moorlb, step};

const POOL: &str = "\
apiVersion: moorlb.io/v1beta1
kind: AddressPool
metadata: {name: lan}
spec:
  addresses: [192.0.2.240-192.0.2.250]
  autoAssign: false
";
const PORT: u16 = 9053;

pub(crate) fn show(lab: &Lab) {
    step("Adding an AddressPool, and the Service echo that asks for it, with a pod on every node");
    print!("\n{POOL}");
    lab.api().apply(POOL);
    for node in lab.nodes() {
        lab.pod(&format!("echo-{}", node.name()), "echo", node).port(PORT).start();
    }
    let echo = lab.service("echo").family("IPv4").annotate("moorlb.io/pool", "lan").udp(PORT, PORT).apply();
    echo.wait_until_ready();
    let address = echo.wait_for_addresses(1)[0];
    let holder = lab.holder(address);
    show_moorlb(lab, &["status"]);

    step(&format!("Pulling the cable of {}, while a client asks {address} every 2 ms", holder.name()));
    let outage = lab.client().longest_silences(&[(address, PORT).into()], || holder.link().cut())[0];
    println!("\nThe client went without an answer for {} ms.", outage.as_millis());
    eventually("the move is reported", || lab.holdings(address).len() > 1);
    show_moorlb(lab, &["status"]);

    holder.link().restore();
    step(&format!("{} is plugged in again; {address} stays with {}", holder.name(), lab.holder(address).name()));
}
