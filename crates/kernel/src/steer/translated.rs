//! Tells the program of the flows that nftables has been forwarding without it, so that it leaves them where they are.

use std::net::SocketAddr;

use moorlb_net::{Family, Frontend, Protocol};

use super::layout::{FrontendKey, mapped};
use super::object::Program;
use crate::conntrack;

/// The program passes over those that are no Service's, and those that it knows.
pub(super) fn keep(program: &Program, protocols: &[Protocol]) {
    for (family, protocol) in
        Family::BOTH.into_iter().flat_map(|family| protocols.iter().map(move |one| (family, *one)))
    {
        let outcome = conntrack::list(family, protocol, |flow| {
            if flow.is_translated() {
                program.run(&mut frame(flow.client, &flow.frontend)).ok();
            }
        });
        if let Err(error) = outcome {
            tracing::debug!(%error, "cannot list the tracked flows");
        }
    }
}

/// `struct translated`, behind an empty Ethernet header.
fn frame(client: SocketAddr, frontend: &Frontend) -> Vec<u8> {
    let FrontendKey { address, port, protocol, zero } = frontend.into();
    [&[0; 14][..], &address, &port, &[protocol], &zero, &mapped(client.ip()), &client.port().to_be_bytes(), &[0; 6]]
        .concat()
}
