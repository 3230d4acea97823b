//! Carries out the agent's eBPF jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use moorlb_agent::{EbpfError, EbpfJob, EbpfReply};
use moorlb_kernel::steer::{self, Error, Steer};
use moorlb_net::health::Probe;
use moorlb_net::rules::{ServiceId, Traffic};

pub(super) struct Ebpf {
    expiry: Duration,
    /// Kept through a failure, so that the verifier is asked only once.
    program: Option<Steer>,
}

impl Ebpf {
    pub(super) fn new(expiry: Duration) -> Self {
        Self { expiry, program: None }
    }

    pub(super) fn run(&mut self, job: EbpfJob) -> Result<EbpfReply, EbpfError> {
        self.attempt(job).map_err(|error| EbpfError { cause: error.to_string(), is_lasting: error.is_lasting() })
    }

    fn attempt(&mut self, job: EbpfJob) -> Result<EbpfReply, Error> {
        let program = match &mut self.program {
            Some(program) => program,
            None => {
                let program = Steer::open(self.expiry)?;
                tracing::debug!(instructions = program.processed(), "the verifier accepts the program");
                self.program.insert(program)
            }
        };
        Ok(match job {
            EbpfJob::Open => {
                EbpfReply::Opened { inherited: program.is_inherited(), podless: Box::new(program.podless()) }
            }
            EbpfJob::Load(neighbors, services) => EbpfReply::Applied(program.load(&neighbors, &services)?),
            EbpfJob::Update(neighbors, changes) => EbpfReply::Applied(program.update(&neighbors, &changes)?),
            EbpfJob::Renew { repair } => {
                program.renew()?;
                if repair { EbpfReply::Applied(program.repair()?) } else { EbpfReply::Renewed }
            }
            EbpfJob::ReadAnswers => EbpfReply::Answers(Box::new(program.answered()?)),
            EbpfJob::Watch => EbpfReply::Seen(program.seen()?),
            EbpfJob::Count => EbpfReply::Counted {
                preceding_programs: program.preceding_programs(),
                traffic: program.traffic(),
                dropped: program.dropped(),
                flow_table_fill: program.flow_table_fill(),
            },
        })
    }

    pub(super) fn traffic(&self) -> BTreeMap<ServiceId, Traffic> {
        self.program.as_ref().map(Steer::traffic).unwrap_or_default()
    }

    pub(super) fn send(&self, probes: &[Probe]) {
        if let Some(program) = &self.program {
            probes.iter().for_each(|probe| program.send(probe));
        }
    }

    pub(super) fn remove(&mut self) {
        if let Err(error) = steer::remove() {
            tracing::warn!(%error, "an earlier steering program may still be attached");
        }
    }
}
