//! The table of UDP flows: one client's datagrams to one port, and the socket that carries them to a backend.

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;

use super::socket::Ends;
use crate::Millis;
use crate::backend::Lease;
use crate::counters::Counters;
use crate::limits::Admission;

/// How many flows are compared to find one to evict.
const EVICTION_SAMPLE: usize = 32;
const ANSWER_TIMEOUT: Millis = 2000;

/// The listener's descriptor and the client.
pub(super) type FlowId = (RawFd, Ends);

pub(super) struct Flow {
    pub(super) id: FlowId,
    pub(super) socket: UdpSocket,
    pub(super) backend: Lease,
    pub(super) counters: Arc<Counters>,
    pub(super) stage: Stage,
    pub(super) last_active: Millis,
    pub(super) last_answer: Option<Millis>,
}

pub(super) enum Stage {
    /// One datagram is out. It is kept, if small, for the next backend in case this one refuses it.
    Opening {
        datagram: Option<Box<[u8]>>,
        tried: Vec<SocketAddr>,
    },
    Open,
    /// The client went on after an answer, so it is more than a single query.
    Conversing,
}

pub(super) struct Flows {
    slots: Slab<Flow>,
    keys: HashMap<FlowId, usize>,
    cursor: usize,
    admission: Arc<Admission>,
}

impl Flow {
    pub(super) fn client_spoke(&mut self, now: Millis) {
        self.last_active = now;
        self.stage = if self.last_answer.is_some() { Stage::Conversing } else { Stage::Open };
    }

    pub(super) fn backend_spoke(&mut self, now: Millis) {
        self.last_active = now;
        self.last_answer = Some(now);
        self.backend.answered();
        if matches!(self.stage, Stage::Opening { .. }) {
            self.stage = Stage::Open;
        }
    }

    /// Whether the flow itself contradicts a verdict that its backend is down.
    pub(super) fn is_being_answered(&self, now: Millis) -> bool {
        self.last_answer.is_some_and(|at| at == self.last_active || now - at < ANSWER_TIMEOUT)
    }
}

impl Flows {
    pub(super) fn new(admission: Arc<Admission>) -> Self {
        Self { slots: Slab::new(), keys: HashMap::new(), cursor: 0, admission }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(super) fn find(&self, id: FlowId) -> Option<usize> {
        self.keys.get(&id).copied()
    }

    pub(super) fn get(&mut self, key: usize) -> Option<&mut Flow> {
        self.slots.get_mut(key)
    }

    /// The key of the next flow to be inserted, after evicting one if the table is full.
    pub(super) fn make_room(&mut self) -> Option<usize> {
        if !self.admission.has_room_for_flow(self.slots.len()) {
            let victim = self.victim()?;
            self.remove(victim).counters.evicted.fetch_add(1, Relaxed);
        }
        Some(self.slots.vacant_key())
    }

    /// The stalest of a sample, sparing conversations: a flood of sources then displaces only itself.
    fn victim(&mut self) -> Option<usize> {
        let capacity = self.slots.capacity();
        let keys = (self.cursor..capacity).chain(0..self.cursor);
        let sample = keys.filter_map(|key| Some((key, self.slots.get(key)?))).take(EVICTION_SAMPLE);
        let sample = sample.inspect(|(key, _)| self.cursor = key + 1);
        sample.min_by_key(|(_, flow)| (matches!(flow.stage, Stage::Conversing), flow.last_active)).map(|(key, _)| key)
    }

    pub(super) fn insert(&mut self, flow: Flow) {
        flow.counters.opened.fetch_add(1, Relaxed);
        self.keys.insert(flow.id, self.slots.insert(flow));
        self.admission.flows.store(self.slots.len(), Relaxed);
    }

    pub(super) fn remove(&mut self, key: usize) -> Flow {
        let flow = self.slots.remove(key);
        flow.counters.closed.fetch_add(1, Relaxed);
        self.keys.remove(&flow.id);
        self.admission.flows.store(self.slots.len(), Relaxed);
        flow
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&Flow) -> bool) {
        let ended: Vec<_> = self.slots.iter().filter(|(_, flow)| !keep(flow)).map(|(key, _)| key).collect();
        for key in ended {
            self.remove(key);
        }
    }
}
