//! The deliver stage: nftables sends each new connection straight to a pod.
//!
//! Everything here blocks. The tables outlive the process.

mod elements;
mod flows;
mod ruleset;

use std::sync::Arc;
use std::time::{Duration, Instant};

use moorlb_net::{Delivery, Family, Frontend, Protocol};

use crate::host;
use crate::nft::{self, Error, Monitor};

/// Keeps the kernel equal to the latest [`Delivery`].
pub struct Deliver {
    families: Vec<Family>,
    lapse: Duration,
    monitor: Monitor,
    state: State,
    renewed: Option<Instant>,
    /// Kept until a flush succeeds.
    suspects: flows::Suspects,
    cannot_flush: bool,
}

enum State {
    /// Nothing is known of the tables, except what was last put there.
    Unknown(Arc<Delivery>),
    /// An earlier agent's tables, left alone for as long as the plan stays this.
    Adopted(Arc<Delivery>),
    Loaded(Arc<Delivery>),
}

/// What [`Deliver::apply`] had to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    Nothing,
    Difference,
    Whole,
    /// Someone else had changed the tables.
    Repair,
}

impl Deliver {
    /// The tables stop acting `lapse` after the last call of [`Self::apply`], at the latest.
    pub fn open(lapse: Duration) -> Result<Self, Error> {
        nft::version()?;
        Ok(Self {
            families: families(),
            lapse,
            monitor: Monitor::open()?,
            state: State::Unknown(Arc::default()),
            renewed: None,
            suspects: flows::Suspects::new(),
            cannot_flush: false,
        })
    }

    /// Says that `delivery` comes from a cache and may be older than the tables, which then stay until it changes.
    pub fn adopt(&mut self, delivery: Arc<Delivery>) {
        self.state = State::Adopted(delivery);
    }

    /// Ends [`Self::adopt`]: the next delivery replaces the tables.
    pub fn disown(&mut self) {
        if let State::Adopted(delivery) = &self.state {
            self.state = State::Unknown(Arc::clone(delivery));
        }
    }

    /// Also repairs damage and postpones the lapse, so call it every second even if nothing changed.
    pub fn apply(&mut self, delivery: &Arc<Delivery>) -> Result<Applied, Error> {
        let tampered = self.monitor.take_tampered();
        let (State::Unknown(old) | State::Adopted(old) | State::Loaded(old)) = &self.state;
        let old = Arc::clone(old);
        let same = Arc::ptr_eq(&old, delivery) || old == *delivery;
        let changed = if same { Vec::new() } else { old.changed_frontends(delivery) };
        // Until a transaction has succeeded below.
        let state = std::mem::replace(&mut self.state, State::Unknown(Arc::clone(&old)));
        let applied = match state {
            State::Adopted(_) if same && !tampered && self.update(String::new()) => {
                self.state = state;
                return Ok(Applied::Nothing);
            }
            State::Loaded(_) if !tampered && same && self.update(String::new()) => Applied::Nothing,
            State::Loaded(_)
                if !tampered
                    && !same
                    && self.update(elements::difference(&old, delivery, &changed, &self.families)) =>
            {
                Applied::Difference
            }
            _ => {
                self.load(delivery)?;
                if matches!(state, State::Loaded(_)) { Applied::Repair } else { Applied::Whole }
            }
        };
        self.state = State::Loaded(Arc::clone(delivery));
        self.suspect(flows::suspects(&old, &changed));
        let flushed = flows::flush(&self.suspects, delivery);
        match &flushed {
            Ok(()) => self.suspects.clear(),
            Err(_) if self.cannot_flush => {}
            Err(error) => tracing::warn!(%error, "cannot delete stale UDP flows; trying again"),
        }
        self.cannot_flush = flushed.is_err();
        Ok(applied)
    }

    /// False if the tables are not what they should be.
    fn update(&mut self, mut script: String) -> bool {
        if self.renewed.is_none_or(|renewed| renewed.elapsed() > self.lapse / 15) {
            script.extend(self.families.iter().map(|family| ruleset::renew(*family, self.lapse)));
            self.renewed = Some(Instant::now());
        }
        script.is_empty()
            || self.monitor.commit(&script).inspect_err(|error| tracing::warn!(%error, "reloading")).is_ok()
    }

    /// Replaces the tables in one transaction. Open connections do not notice.
    fn load(&mut self, delivery: &Delivery) -> Result<(), Error> {
        let left = installed(&self.families).filter(|frontend| frontend.port.protocol == Protocol::Udp);
        self.suspect(left.map(|frontend| (frontend, true)).collect::<Vec<_>>());
        let (empty, all) = (Delivery::default(), Vec::from_iter(delivery.routes.keys().copied()));
        self.suspect(flows::suspects(&empty, &all));
        let table = |family: &Family| {
            ruleset::delete(*family) + &ruleset::create(*family) + &ruleset::renew(*family, self.lapse)
        };
        let tables: String = self.families.iter().map(table).collect();
        self.monitor.commit(&(tables + &elements::difference(&empty, delivery, &all, &self.families)))?;
        self.renewed = Some(Instant::now());
        Ok(())
    }

    fn suspect(&mut self, frontends: impl IntoIterator<Item = (Frontend, bool)>) {
        for (frontend, was_ours) in frontends {
            *self.suspects.entry(frontend).or_default() |= was_ours;
        }
    }
}

/// Removes the tables, and the flows that they translated.
pub fn remove() -> Result<(), Error> {
    let families = families();
    let frontends = installed(&families).map(|frontend| (frontend, true)).collect();
    nft::commit(&families.into_iter().map(ruleset::delete).collect::<String>())?;
    Ok(flows::flush(&frontends, &Delivery::default())?)
}

fn families() -> Vec<Family> {
    Family::BOTH.into_iter().filter(|family| host::has_family(*family)).collect()
}

fn installed(families: &[Family]) -> impl Iterator<Item = Frontend> {
    families.iter().filter_map(|family| flows::installed(*family)).flatten()
}
