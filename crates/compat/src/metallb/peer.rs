//! MetalLB's BGPPeers, each with its BFDProfile.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::SecretReference;
use kube::core::Duration;
use moorlb_api::bgp::{AddressFamily, Bfd, BgpPeerSpec, DynamicAsn, GracefulRestart, PasswordSecret};
use moorlb_api::{BgpPeer, Selector};
use serde::Deserialize;

use super::{Kind, Note, Object, Password, Peer, of_kind};

// MetalLB's defaults, where ours differ. Routers have been set up to agree with them.
const HOLD_SECONDS: i64 = 90;
const BFD_MILLISECONDS: i64 = 300;

/// Both versions: v1beta1 has a subset of the fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PeerSpec {
    #[serde(rename = "myASN")]
    my_asn: i64,
    #[serde(rename = "localASN")]
    local_asn: i64,
    #[serde(rename = "peerASN")]
    peer_asn: i64,
    #[serde(rename = "dynamicASN")]
    dynamic_asn: Option<Dynamic>,
    peer_address: String,
    interface: String,
    source_address: String,
    peer_port: i64,
    hold_time: Option<Duration>,
    keepalive_time: Option<Duration>,
    connect_time: Option<Duration>,
    #[serde(rename = "routerID")]
    router_id: String,
    node_selectors: Vec<Selector>,
    password: String,
    password_secret: SecretReference,
    bfd_profile: String,
    enable_graceful_restart: bool,
    ebgp_multi_hop: bool,
    vrf: String,
    dual_stack_address_family: bool,
    /// Deprecated: what it asked for is now the default.
    #[serde(rename = "disableMP")]
    _disable_mp: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Dynamic {
    Internal,
    External,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ProfileSpec {
    receive_interval: Option<i64>,
    transmit_interval: Option<i64>,
    detect_multiplier: Option<i64>,
    passive_mode: bool,
    minimum_ttl: Option<i64>,
    echo_mode: bool,
    #[serde(rename = "echoInterval")]
    _echo_interval: i64,
}

pub(super) fn translate(objects: &[&Object], notes: &mut Vec<Note>) -> Vec<Peer> {
    let profiles = of_kind(objects, Kind::BfdProfile).filter_map(|object| Some((object.name(), bfd(object, notes)?)));
    let profiles: BTreeMap<_, _> = profiles.collect();
    of_kind(objects, Kind::Peer).filter_map(|object| peer(object, &profiles, notes)).collect()
}

fn bfd(object: &Object, notes: &mut Vec<Note>) -> Option<Bfd> {
    let spec: ProfileSpec = object.read(notes)?;
    if spec.echo_mode {
        notes.push(object.note("spec.echoMode has no effect: MoorLB's BFD uses control packets alone."));
    }
    Some(Bfd {
        transmit_milliseconds: spec.transmit_interval.or(Some(BFD_MILLISECONDS)),
        receive_milliseconds: spec.receive_interval.or(Some(BFD_MILLISECONDS)),
        detect_multiplier: spec.detect_multiplier,
        passive: spec.passive_mode,
        minimum_ttl: spec.minimum_ttl,
        echo: false,
    })
}

fn peer(object: &Object, profiles: &BTreeMap<&str, Bfd>, notes: &mut Vec<Note>) -> Option<Peer> {
    let theirs: PeerSpec = object.read(notes)?;
    if !theirs.vrf.is_empty() {
        notes.push(object.note("MoorLB does not peer inside a VRF (spec.vrf), so the peer is left out."));
        return None;
    }
    let bfd = profiles.get(theirs.bfd_profile.as_str()).cloned();
    if bfd.is_none() && !theirs.bfd_profile.is_empty() {
        let name = &theirs.bfd_profile;
        notes.push(object.note(format!("There is no BFDProfile {name:?}, so it peers without BFD. Create it.")));
    }
    let secret = theirs.password_secret.name.clone().and_then(text).map(Password::Secret);
    let password = text(theirs.password.clone()).map(Password::Inline).or(secret);
    let password_secret =
        password.as_ref().map(|_| PasswordSecret { name: format!("bgp-{}", object.name()), key: None });
    let spec = BgpPeerSpec { bfd, password_secret, ..spec(theirs) };
    Some(Peer { peer: BgpPeer { metadata: object.identity(object.name()), spec, status: None }, password })
}

fn spec(theirs: PeerSpec) -> BgpPeerSpec {
    let keepalive_seconds = seconds(theirs.keepalive_time);
    let families = match theirs.peer_address.as_str() {
        _ if theirs.dual_stack_address_family => Vec::new(),
        "" => Vec::new(),
        address if address.contains(':') => vec![AddressFamily::IPv6],
        _ => vec![AddressFamily::IPv4],
    };
    BgpPeerSpec {
        my_asn: number(theirs.local_asn).unwrap_or(theirs.my_asn),
        peer_asn: number(theirs.peer_asn),
        dynamic_asn: theirs.dynamic_asn.map(|mode| match mode {
            Dynamic::Internal => DynamicAsn::Internal,
            Dynamic::External => DynamicAsn::External,
        }),
        multihop: (theirs.ebgp_multi_hop && theirs.interface.is_empty()).then_some(true),
        peer_address: text(theirs.peer_address),
        interface: text(theirs.interface),
        peer_port: number(theirs.peer_port).filter(|port| *port != 179),
        source_address: text(theirs.source_address),
        router_id: text(theirs.router_id),
        families,
        node_selectors: theirs.node_selectors,
        hold_seconds: seconds(theirs.hold_time).or(keepalive_seconds.is_none().then_some(HOLD_SECONDS)),
        keepalive_seconds,
        connect_retry_seconds: seconds(theirs.connect_time),
        graceful_restart: theirs.enable_graceful_restart.then(GracefulRestart::default),
        ..BgpPeerSpec::default()
    }
}

// Go writes an unset field as its zero value: "", 0 or 0s.

fn text(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn number(number: i64) -> Option<i64> {
    Some(number).filter(|number| *number != 0)
}

fn seconds(duration: Option<Duration>) -> Option<i64> {
    number(std::time::Duration::from(duration?).as_secs_f64().ceil() as i64)
}
