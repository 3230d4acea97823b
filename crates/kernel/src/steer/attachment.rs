//! Keeps the program on the wanted links. A failure on one link affects no other.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;

use super::object::Program;
use super::tc::{Hook, Hooks, Notices, Tc};

pub(super) struct Attachment {
    tc: Tc,
    notices: Notices,
    wanted: BTreeSet<u32>,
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
            wanted: BTreeSet::new(),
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

    /// Has the next survey look at every link.
    pub(super) fn reset(&mut self) {
        self.unsettled = true;
        self.strays = true;
    }

    pub(super) fn want(&mut self, links: &BTreeSet<u32>, egress: bool) {
        if self.wanted != *links {
            self.wanted.clone_from(links);
            self.reset();
        }
        if egress && !self.egress {
            self.egress = true;
            self.unsettled = true;
        }
    }

    /// What the links have, if there may be anything to [`Self::attach`].
    pub(super) fn survey(&mut self) -> io::Result<Option<BTreeMap<u32, Hooks>>> {
        self.unsettled |= self.notices.take(&self.wanted);
        if !self.unsettled {
            return Ok(None);
        }
        let present = self.tc.survey(|link| self.strays || self.wanted.contains(&link))?;
        let is_ingress_only = |link: &u32| present.get(link).is_some_and(|hooks| hooks.ingress_only);
        self.ingress_only = self.wanted.iter().copied().filter(is_ingress_only).collect();
        Ok(Some(present))
    }

    pub(super) fn attach(&mut self, present: &BTreeMap<u32, Hooks>, ingress: &Program, egress: &Program) {
        self.failed.clear();
        self.egress_failed.clear();
        for link in &self.wanted {
            let hooks = present.get(link);
            if let Err(error) = self.tc.attach(*link, Hook::Ingress, ingress, hooks) {
                self.failed.insert(*link, format!("cannot attach a tc filter: {error}"));
                continue;
            }
            let needs_egress = self.egress || hooks.is_some_and(|hooks| hooks.has(Hook::Egress));
            if !needs_egress || self.ingress_only.contains(link) {
                continue;
            }
            if let Err(error) = self.tc.attach(*link, Hook::Egress, egress, hooks) {
                tracing::debug!(link, %error, "cannot attach the egress filter");
                self.egress_failed.insert(*link);
            }
        }
        self.strays = false;
        for (link, hooks) in present.iter().filter(|(link, _)| !self.wanted.contains(link)) {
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
