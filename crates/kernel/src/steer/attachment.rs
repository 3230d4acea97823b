//! Keeps the program on the wanted links. A failure on one link affects no other.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;

use super::object::Programs;
use super::tc::{Hook, Hooks, Notices, Tc};

/// What a link is to the programs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Uplink,
    /// Of the bridge with this index.
    Port(u32),
    Tunnel,
    Splitter,
}

pub(super) struct Attachment {
    tc: Tc,
    notices: Notices,
    wanted: BTreeMap<u32, Role>,
    /// Set once a frontend needs the egress filter. Until then outgoing packets do not pay for one.
    egress: bool,
    /// Whether the wanted links have to be looked at again.
    unsettled: bool,
    /// Whether other links may have the program.
    strays: bool,
    failed: BTreeMap<u32, String>,
    ingress_only: BTreeSet<u32>,
    egress_failed: BTreeSet<u32>,
}

impl Attachment {
    pub(super) fn open() -> io::Result<Self> {
        Ok(Self {
            tc: Tc::open()?,
            notices: Notices::open()?,
            wanted: BTreeMap::new(),
            egress: false,
            unsettled: false,
            strays: false,
            failed: BTreeMap::new(),
            ingress_only: BTreeSet::new(),
            egress_failed: BTreeSet::new(),
        })
    }

    /// The ids of MoorLB's programs on any link.
    pub(super) fn programs(&mut self) -> io::Result<HashSet<u32>> {
        Ok(self.tc.survey(|_| true)?.values().flat_map(Hooks::programs).collect())
    }

    /// Whether an uplink has no program of MoorLB's yet.
    pub(super) fn lacks_a_link(&mut self) -> io::Result<bool> {
        let present = self.tc.survey(|link| self.wanted.contains_key(&link))?;
        let lacks = |link| present.get(link).is_none_or(|hooks: &Hooks| !hooks.has(Hook::Ingress));
        Ok(self.wanted.iter().any(|(link, role)| *role == Role::Uplink && lacks(link)))
    }

    /// Has the next survey look at every link.
    pub(super) fn reset(&mut self) {
        self.unsettled = true;
        self.strays = true;
    }

    pub(super) fn want(&mut self, links: BTreeMap<u32, Role>) {
        if self.wanted != links {
            self.wanted = links;
            self.reset();
        }
    }

    pub(super) fn want_egress(&mut self, egress: bool) {
        if egress && !self.egress {
            self.egress = true;
            self.unsettled = true;
        }
    }

    /// What the links have, if there may be anything to [`Self::attach`].
    pub(super) fn survey(&mut self) -> io::Result<Option<BTreeMap<u32, Hooks>>> {
        self.unsettled |= self.notices.take(|link| self.wanted.contains_key(&link));
        if !self.unsettled {
            return Ok(None);
        }
        let present = self.tc.survey(|link| self.strays || self.wanted.contains_key(&link))?;
        let is_ingress_only = |link: &u32| present.get(link).is_some_and(|hooks| hooks.ingress_only);
        self.ingress_only = self
            .wanted
            .iter()
            .filter(|(_, role)| **role == Role::Uplink)
            .map(|(link, _)| *link)
            .filter(is_ingress_only)
            .collect();
        Ok(Some(present))
    }

    pub(super) fn attach(&mut self, present: &BTreeMap<u32, Hooks>, programs: &Programs) {
        self.failed.clear();
        self.egress_failed.clear();
        for (link, role) in &self.wanted {
            let hooks = present.get(link);
            let (blamed, filters) = match role {
                Role::Uplink => (*link, &[(Hook::Ingress, &programs.ingress)][..]),
                Role::Port(bridge) => (*bridge, &[(Hook::Ingress, &programs.lift)][..]),
                Role::Tunnel => (*link, &[(Hook::Ingress, &programs.ingress), (Hook::Egress, &programs.wrap)][..]),
                Role::Splitter => (*link, &[(Hook::Egress, &programs.wrap)][..]),
            };
            if let Err(error) =
                filters.iter().try_for_each(|(hook, program)| self.tc.attach(*link, *hook, program, hooks))
            {
                self.failed.insert(blamed, format!("cannot attach a tc filter: {error}"));
                continue;
            }
            let needs_egress = self.egress || hooks.is_some_and(|hooks| hooks.has(Hook::Egress));
            if *role != Role::Uplink || !needs_egress || self.ingress_only.contains(link) {
                continue;
            }
            if let Err(error) = self.tc.attach(*link, Hook::Egress, &programs.egress, hooks) {
                tracing::debug!(link, %error, "cannot attach the egress filter");
                self.egress_failed.insert(*link);
            }
        }
        self.strays = false;
        for (link, hooks) in present.iter().filter(|(link, _)| !self.wanted.contains_key(link)) {
            if let Err(error) = self.tc.detach(*link, hooks) {
                tracing::debug!(link, %error, "cannot remove a tc filter");
                self.strays = true;
            }
        }
        self.unsettled = self.strays || !self.failed.is_empty() || !self.egress_failed.is_empty();
    }

    pub(super) fn failed(&self) -> &BTreeMap<u32, String> {
        &self.failed
    }

    pub(super) fn without_egress_hook(&self) -> BTreeSet<u32> {
        &self.ingress_only | &self.egress_failed
    }
}
