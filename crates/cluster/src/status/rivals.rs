//! Notices another controller overwriting a Service's addresses, and backs off instead of fighting it.

use std::collections::HashMap;
use std::time::Duration;

use moorlb_plan::model::{Ingress, Service};
use moorlb_plan::{Key, Snapshot, text};
use tokio::time::Instant;

/// Overwrites that are undone at once. k3s clears the status of Services that are not its own now and then.
const TOLERATED: u32 = 2;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long our addresses must stand for the contest to be over.
const SETTLE_TIME: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Rivals(HashMap<Key, Contest>);

struct Contest {
    uid: String,
    /// What MoorLB last put in status.
    ours: Ingress,
    overwrites: u32,
    overwritten: bool,
    /// When `overwritten` last changed.
    since: Instant,
    rival: Option<String>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Rivalry {
    pub(super) message: String,
    /// Whether to leave the rival's addresses in status for now.
    pub(super) pause: bool,
}

impl Rivals {
    /// Call it with a Service that has no write pending. `wanted` is what its status should hold.
    pub(super) fn review(&mut self, service: &Service, wanted: &Ingress, now: Instant) -> Option<Rivalry> {
        if service.status.ingress == *wanted {
            self.wrote(&service.key, &service.uid, wanted, now);
        }
        let contest = self.0.get_mut(&service.key)?;
        if !contest.overwritten && now - contest.since >= SETTLE_TIME {
            contest.overwrites = 0;
        }
        if !contest.overwritten && service.status.ingress != contest.ours {
            contest.overwrites += 1;
            contest.overwritten = true;
            contest.since = now;
            contest.rival = service.status.other_writer.clone().or(contest.rival.take());
        }
        let excess = contest.overwrites.checked_sub(TOLERATED + 1)?;
        let rival = contest.rival.as_deref().map_or("Another controller".to_owned(), |name| {
            format!("The controller with field manager {}", text::quote(name))
        });
        Some(Rivalry {
            message: format!("{rival} keeps overwriting status.loadBalancer."),
            pause: contest.overwritten
                && now - contest.since < LONGEST_PAUSE.min(Duration::from_secs(1 << excess.min(8))),
        })
    }

    pub(super) fn wrote(&mut self, key: &Key, uid: &str, ingress: &Ingress, now: Instant) {
        let contest = self.0.entry(key.clone()).or_insert_with(|| Contest {
            uid: uid.to_owned(),
            ours: Ingress::default(),
            overwrites: 0,
            overwritten: false,
            since: now,
            rival: None,
        });
        contest.ours.clone_from(ingress);
        if contest.overwritten {
            contest.overwritten = false;
            contest.since = now;
        }
    }

    /// Whether time alone will change an answer of [`Self::review`].
    pub(super) fn is_active(&self) -> bool {
        self.0.values().any(|contest| contest.overwrites > TOLERATED)
    }

    pub(super) fn forget_departed(&mut self, snapshot: &Snapshot) {
        self.0.retain(|key, contest| {
            snapshot.services.get(key).is_some_and(|s| s.wants_load_balancer && s.uid == contest.uid)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_persistent_rival_is_named_waited_out_and_forgotten() {
        let ours = Ingress { addresses: vec![[192, 0, 2, 1].into()], ..Ingress::default() };
        let (mut rivals, mut service, start) = (Rivals::default(), Service::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        service.status.other_writer = Some("k3s".into());
        for _ in 0..TOLERATED {
            rivals.wrote(&service.key, "", &ours, start);
            assert_eq!(rivals.review(&service, &ours, start), None);
        }
        rivals.wrote(&service.key, "", &ours, start);
        let rivalry = rivals.review(&service, &ours, start).unwrap();
        assert!(rivalry.pause && rivalry.message.contains("\"k3s\""), "{rivalry:?}");
        assert!(!rivals.review(&service, &ours, at(1)).unwrap().pause);

        service.status.ingress = ours.clone();
        assert!(rivals.review(&service, &ours, at(2)).is_some());
        assert_eq!(rivals.review(&service, &ours, at(2) + SETTLE_TIME), None);
        assert!(!rivals.is_active());
    }
}
