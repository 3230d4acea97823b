//! Seeded mutations of good input, for the parsers of text, files, objects and neighbours' frames.
//!
//! `make fuzz` tries ten times as many, also for the parsers in `moorlb-announce` and `moorlb-kernel`.

#![cfg(test)]

mod files;
mod mutate;
mod objects;

use std::fmt::{Debug, Display};
use std::str::FromStr;

use moorlb_announce::l2::echo::Echo;
use moorlb_announce::l2::neighbor::Message;
use moorlb_api::Selector;
use moorlb_net::bgp::Community;
use moorlb_net::mark::Mark;
use moorlb_net::{Mac, Port, PortRange};
use moorlb_plan::ranges::Range;

fn reads_back<T: FromStr<Err = String> + Display + Debug + PartialEq>(samples: &[&str]) {
    mutate::bytes(samples, 5000, |bytes| match String::from_utf8_lossy(bytes).parse::<T>() {
        Ok(value) => assert_eq!(value.to_string().parse(), Ok(value)),
        Err(error) => assert!(!error.is_empty() && !error.contains('\n'), "{error:?}"),
    });
}

#[test]
fn a_word_is_refused_in_one_line_or_reads_back_as_it_is_shown() {
    reads_back::<Range>(&["192.0.2.240-192.0.2.250", "2001:db8::/120", "0.0.0.0/0", "::-ffff::", "192.0.2.9"]);
    reads_back::<Community>(&["64500:1", "large:4200000000:1:2", "no-export"]);
    reads_back::<Mac>(&["02:00:5e:10:00:01"]);
    reads_back::<Port>(&["TCP/22", "sctp/65535"]);
    reads_back::<PortRange>(&["UDP/5000-5010", "TCP/1"]);
    reads_back::<Mark>(&["0x1000/0x1f00", "64"]);
}

#[test]
fn a_selector_is_refused_in_one_line_or_can_be_asked() {
    mutate::bytes(&["zone in (a, b),!edge", "tier!=db,role==web", "disk notin (hdd)"], 5000, |bytes| {
        match String::from_utf8_lossy(bytes).parse::<Selector>() {
            Ok(selector) => _ = selector.matches_by(|_| Some("a")),
            Err(error) => assert!(!error.is_empty() && !error.contains('\n'), "{error:?}"),
        }
    });
}

#[test]
fn an_echo_is_ignored_or_reads_back() {
    let echo = |address: &str| Echo {
        from: Mac([2; 6]),
        to: Mac([4; 6]),
        is_reply: false,
        address: address.parse().unwrap(),
        token: 7,
    };
    mutate::bytes(&["192.0.2.9", "2001:db8::9"].map(|address| echo(address).encode()), 20_000, |frame| {
        if let Some(echo) = Echo::decode(frame) {
            assert_eq!(Echo::decode(&echo.encode()), Some(echo));
        }
    });
}

#[test]
fn an_arp_or_ndp_frame_is_ignored_or_can_be_answered() {
    let (us, them) = (Mac([2, 0, 0, 0, 0, 1]), Mac([2, 0, 0, 0, 0, 2]));
    let messages = ["192.0.2.9", "2001:db8::9"].into_iter().flat_map(|address| {
        let address = address.parse().unwrap();
        Message::announcements(them, address).chain([Message::probe(them, address)])
    });
    mutate::bytes(&messages.map(|message| message.encode()).collect::<Vec<_>>(), 20_000, |frame| {
        if let Some(answer) = Message::decode(frame).and_then(|message| message.answer(us, us)) {
            assert_eq!(answer.encode()[6..12], us.0);
        }
    });
}
