//! `moorlb migrate -f`, which needs no cluster.

use std::fs;
use std::process::Command;

use moorlb_lab::{Output, Value, json};

use crate::MOORLB;
use crate::support::succeeded;

const SAMPLE: &str = include_str!("files/metallb.yaml");

fn convert(content: impl AsRef<[u8]>) -> Output {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("saved.yaml"), content).unwrap();
    fs::write(directory.path().join("README.md"), "{ not: [yaml").unwrap();
    Command::new(MOORLB).args(["migrate", "-f"]).arg(directory.path()).output().unwrap().into()
}

fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

#[test]
fn metallbs_files_become_moorlbs_with_the_rest_named_on_top() {
    let converted = succeeded(convert(SAMPLE)).stdout;
    assert!(converted.starts_with("# Does not carry over:\n# - BFDProfile echoing: spec.echoMode"), "{converted}");
    let ours = |kind, name, spec| json!({"apiVersion": "moorlb.io/v1beta1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "bgp-router", "namespace": "moorlb-system"},
        "stringData": {"password": "open-sesame"},
    });
    let lan = json!({
        "addresses": ["192.0.2.100 - 192.0.2.109", "2001:db8::100/124"], "autoAssign": true,
        "shareAcrossNamespaces": true, "announce": [{"l2": {}}],
    });
    let routed = json!({
        "addresses": ["203.0.113.0/28"], "autoAssign": false, "skipEndAddresses": true, "shareAcrossNamespaces": true,
        "announce": [{"bgp": {"communities": ["64500:7"]}}],
    });
    let router = json!({
        "myASN": 64500, "peerASN": 64501, "peerAddress": "192.0.2.1", "families": ["IPv4"], "holdSeconds": 90,
        "passwordSecret": {"name": "bgp-router"},
        "bfd": {"transmitMilliseconds": 300, "receiveMilliseconds": 300, "detectMultiplier": 50},
    });
    let expected = [
        secret,
        ours("AddressPool", "lan", lan),
        ours("AddressPool", "routed", routed),
        ours("BGPPeer", "router", router),
    ];
    assert_eq!(documents(&converted), expected);
}

#[test]
fn every_way_of_saving_them_gives_the_same() {
    let expected = convert(SAMPLE).stdout;
    let list = json!({"apiVersion": "v1", "kind": "List", "items": documents(SAMPLE)});
    let as_the_server_lists = documents(SAMPLE).into_iter().map(|mut item| {
        let (kind, version) = (item["kind"].take(), item["apiVersion"].take());
        json!({"apiVersion": version, "kind": format!("{}List", kind.as_str().unwrap()), "items": [item]}).to_string()
    });
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let variants: [(&str, Vec<u8>); 8] = [
        ("UTF-16", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("CRLF and a byte order mark", windows.clone().into()),
        ("Latin-1", [b"# caf\xe9\n", SAMPLE.as_bytes()].concat()),
        ("empty documents", format!("---\n# nothing\n---\n{SAMPLE}---\n").into()),
        ("joined files", format!("{SAMPLE}---\n{windows}").into()),
        ("a YAML List", serde_saphyr::to_string(&list).unwrap().into()),
        ("a JSON List", format!("{list:#}").into()),
        ("typed lists", as_the_server_lists.collect::<String>().into()),
    ];
    for (name, content) in variants {
        let output = convert(content);
        assert_eq!(output.stdout, expected, "{name}: {}", output.stderr);
    }
}

#[test]
fn a_file_that_cannot_be_converted_is_named_with_the_cause() {
    let cases = [
        (SAMPLE.replace("  myASN", "\t- myASN"), "saved.yaml: this is neither YAML nor JSON"),
        (SAMPLE.replace("  name: routed\n", ""), "saved.yaml: one IPAddressPool has no metadata.name"),
        ("kind: Deployment\napiVersion: apps/v1\n".to_owned(), "found nothing to convert"),
        (String::new(), "found nothing to convert"),
    ];
    for (content, expected) in cases {
        let output = convert(content);
        assert!(output.code == Some(1) && output.stderr.contains(expected), "{output:?}");
        assert!(output.stdout.is_empty() && !output.stderr.contains("open-sesame"));
    }
}
