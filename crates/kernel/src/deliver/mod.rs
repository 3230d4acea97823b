//! The deliver stage: nftables sends each new connection straight to a pod.
//!
//! Everything here blocks. The tables outlive the process.

mod drops;
mod elements;
mod flows;
mod installed;
mod numbers;
mod ranges;
mod ruleset;
mod service;
mod support;
mod tables;

use std::collections::BTreeMap;
use std::time::Duration;

use moorlb_net::mark::Marks;
use moorlb_net::rules::{NodeRules, RuleChanges, Services};
use moorlb_net::{Family, Protocol};

use self::drops::Drops;
use self::elements::Elements;
use self::flows::Suspects;
pub use self::ruleset::Feature;
pub use self::support::{Absence, Support};
use self::tables::Tables;
use crate::nft::{self, Error, Monitor};

/// Applies rules to the kernel, and reports what becomes of them.
pub struct Deliver {
    support: Support,
    expiry: Duration,
    marks: Marks,
    monitor: Monitor,
    /// What was last asked for.
    tables: Tables,
    /// The kernel has taken it.
    is_loaded: bool,
    suspects: Suspects,
    cannot_flush: bool,
    drops: Drops,
}

impl Deliver {
    /// Changes nothing. The tables stop acting `expiry` after the last [`Self::load`] or [`Self::renew`].
    pub fn open(expiry: Duration, marks: Marks) -> Result<Self, Error> {
        nft::version()?;
        Ok(Self {
            support: Support::presumed(),
            expiry,
            marks,
            monitor: Monitor::open()?,
            tables: Tables::default(),
            is_loaded: false,
            suspects: Suspects::default(),
            cannot_flush: false,
            drops: Drops::starting_now(),
        })
    }

    /// What the last load left out.
    pub fn support(&self) -> &Support {
        &self.support
    }

    /// Replaces the tables in one transaction. Connections do not notice, and clients keep their pods.
    pub fn load(&mut self, node: &NodeRules, services: &Services) -> Result<(), Error> {
        self.is_loaded = false;
        for rules in self.tables.services() {
            self.suspects.leave_service(rules);
        }
        let mut earlier = Vec::new();
        for family in self.support.families() {
            let Some(frontends) = installed::frontends(family) else { continue };
            self.suspects.leave(frontends, true);
            earlier.push(family);
        }
        for rules in services.values() {
            self.suspects.arrive(rules);
        }
        match self.replace(node, services, &earlier) {
            Err(Error::Refused(_)) if self.survey()? => self.replace(node, services, &earlier)?,
            outcome => outcome?,
        }
        self.is_loaded = true;
        self.flush_only(&[Protocol::Udp]);
        Ok(())
    }

    /// Changes what differs, in one transaction. It needs a [`Self::load`] first, and another after any error.
    pub fn update(&mut self, node: &NodeRules, changes: &RuleChanges) -> Result<(), Error> {
        if !self.is_loaded {
            return Err(Error::NotLoaded);
        }
        self.suspect(changes);
        let script = self.tables.change(node, changes, &self.support.families());
        if !script.is_empty() {
            self.monitor.commit(&script).inspect_err(|_| self.is_loaded = false)?;
        }
        self.flush_only(&[Protocol::Udp]);
        Ok(())
    }

    /// Postpones the expiry, also of an earlier agent's tables. Fails if they are missing.
    pub fn renew(&mut self) -> Result<(), Error> {
        let script: String = self.support.tables().map(|(family, _)| ruleset::renew(family, self.expiry)).collect();
        self.monitor.commit(&script)
    }

    /// Whether someone else may have changed the tables since the last load, or since [`Self::open`] without one.
    pub fn is_damaged(&mut self) -> bool {
        self.monitor.is_tampered()
    }

    /// Deletes the tracked flows that changes have left stale. A change does that itself only for UDP.
    ///
    /// The others wait for this call, so that many changes share one search of the TCP connections.
    pub fn flush(&mut self) {
        if self.is_loaded {
            self.flush_only(&Protocol::ALL);
        }
    }

    /// The packets that the rules have dropped or refused since [`Self::open`], by reason.
    pub fn dropped(&mut self) -> BTreeMap<&'static str, u64> {
        self.drops.read().clone()
    }

    /// Asks again if the kernel lacked something, whose module may have been installed since. True calls for a load.
    pub fn resurvey(&mut self) -> Result<bool, Error> {
        if self.support == Support::presumed() { Ok(false) } else { self.survey() }
    }

    /// `earlier` are the families that have a table now.
    fn replace(&mut self, node: &NodeRules, services: &Services, earlier: &[Family]) -> Result<(), Error> {
        let families = self.support.families();
        let mut script = String::new();
        let mut afterwards = String::new();
        for (family, missing) in self.support.tables() {
            script += &ruleset::delete(family);
            script += &ruleset::create(family, missing, self.marks);
            script += &ruleset::renew(family, self.expiry);
            if earlier.contains(&family) {
                script += &ruleset::add_second_look(family);
                afterwards += &ruleset::delete_second_look(family);
            }
        }
        self.tables = Tables::default();
        let all = services.iter().map(|(id, rules)| (*id, Some(rules.clone()))).collect();
        script += &self.tables.change(node, &all, &families);
        script += &installed::clients(&families).script_from(&Elements::default(), &families);
        self.drops.read();
        self.monitor.reset();
        self.monitor.commit(&script)?;
        self.drops.note_new_tables();
        if afterwards.is_empty() { Ok(()) } else { self.monitor.commit(&afterwards) }
    }

    /// Returns whether there are other rules to load now. A kernel that takes no family at all is left to say so.
    fn survey(&mut self) -> Result<bool, Error> {
        let found = Support::survey()?;
        let is_new = found != self.support && found.tables().next().is_some();
        if is_new {
            self.support = found;
            self.is_loaded = false;
        }
        Ok(is_new)
    }

    fn suspect(&mut self, changes: &RuleChanges) {
        let mut arriving = Vec::new();
        for (id, new) in changes {
            let old = self.tables.service(*id);
            if old.zip(new.as_ref()).is_some_and(|(old, new)| flows::keeps_all(old, new)) {
                continue;
            }
            if let Some(old) = old {
                self.suspects.leave_service(old);
            }
            arriving.extend(new);
        }
        // Last, since a frontend can pass from one Service to another.
        for rules in arriving {
            self.suspects.arrive(rules);
        }
    }

    fn flush_only(&mut self, protocols: &[Protocol]) {
        let outcome = self.suspects.flush(protocols);
        if let Err(error) = &outcome
            && !self.cannot_flush
        {
            tracing::warn!(%error, "cannot delete stale flows; trying again");
        }
        self.cannot_flush = outcome.is_err();
    }
}

/// Removes the tables, and the flows that they translated.
pub fn remove() -> Result<(), Error> {
    let mut suspects = Suspects::default();
    for family in Support::presumed().families() {
        let left = installed::frontends(family);
        match nft::commit(&ruleset::delete(family)) {
            // The kernel has no nftables for this family.
            Err(Error::Refused(_)) if left.is_none() => {}
            outcome => outcome?,
        }
        suspects.leave(left.into_iter().flatten(), true);
    }
    Ok(suspects.flush(&Protocol::ALL)?)
}
