//! Frames that no agent has just sent.

use moorlb_announce::l2::Packet;
use moorlb_announce::l2::frame::{Claim, Frame, Key, Page, State};
use moorlb_net::Mac;

use crate::lan::{Dice, Lan, floating, mac, ms};

/// A cluster with a past, and every packet of that past.
fn cluster_with_history() -> (Lan, Vec<Packet>) {
    let mut lan = Lan::new(1, 3, 2);
    lan.recording = Some(Vec::new());
    let mut lan = lan.settled();
    for node in 0..3 {
        lan.rank(node, Some(1), 0..3);
        lan.run(ms(200));
        lan.rank(node, Some(0), 0..3);
        lan.kill(node);
        lan.start(node);
        lan.run(ms(200));
    }
    lan.run(ms(4000));
    lan.takeovers.clear();
    let history = lan.recording.take().unwrap_or_default();
    (lan, history)
}

fn replay(lan: &mut Lan, history: &[Packet]) {
    for packet in history.iter().filter(|packet| matches!(packet, Packet::Agent(_))) {
        lan.send(0, packet.clone());
        lan.run(ms(1));
    }
}

#[test]
fn replayed_frames_change_nothing_even_for_an_agent_that_has_forgotten_them() {
    let (mut lan, history) = cluster_with_history();
    let before = [0, 1].map(|number| lan.holding(floating(number)));
    replay(&mut lan, &history);
    for node in 0..3 {
        lan.kill(node);
        lan.start(node);
        replay(&mut lan, &history);
    }
    assert_eq!([0, 1].map(|number| lan.holding(floating(number))), before);
    assert_eq!(lan.takeovers, []);
}

#[test]
fn replayed_heartbeats_do_not_keep_a_dead_holder_alive() {
    let (mut lan, history) = cluster_with_history();
    let (holder, holding) = lan.holding(floating(0));
    lan.power_off(holder);
    replay(&mut lan, &history[history.len() - 300..]);
    lan.run(ms(20));
    assert_eq!(mac(lan.holding(floating(0)).0), holding.standbys[0]);
}

#[test]
fn a_claim_signed_with_another_key_is_not_read() {
    let claims = vec![Claim { address: floating(0), term: 99, state: State::Holding, standbys: Vec::new() }];
    let page = Some(Page { index: 0, count: 1, claims });
    let bytes = Frame { from: mac(1), to: Mac::BROADCAST, page, ..Frame::default() }.encode(&Key::new(b"theirs"));
    assert_eq!(Packet::decode(&bytes, Some(&Key::new(b"ours"))), None);
    assert_eq!(Packet::decode(&bytes, None), None);
}

#[test]
fn damaged_truncated_and_random_frames_move_nothing() {
    let (mut lan, history) = cluster_with_history();
    let (key, mut dice) = (Key::new(b"ours"), Dice(1));
    let originals: Vec<_> = history.iter().map(|packet| packet.encode(&key)).collect();
    let scale = option_env!("FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap());
    for _ in 0..20_000 * scale {
        let original = &originals[dice.below(originals.len())];
        let mut bytes = original.clone();
        match dice.below(3) {
            0 => bytes.truncate(dice.below(original.len())),
            1 => (0..3).for_each(|_| bytes[dice.below(original.len())] = dice.roll() as u8),
            _ => bytes.iter_mut().skip(dice.below(24)).for_each(|byte| *byte = dice.roll() as u8),
        }
        if let Some(packet) = Packet::decode(&bytes, Some(&key)) {
            assert!(matches!(packet, Packet::Neighbor(_)) || bytes == *original, "{bytes:02x?}");
            lan.send(0, packet);
            lan.run(ms(1));
        }
    }
    assert_eq!(lan.takeovers, []);
}
