//! One peering's life: find the router, connect, talk, wait, and again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moorlb_announce::bgp::{Backoff, Connection, Failure, Local, State, Stop};
use moorlb_api::bgp::PeeringReport;
use moorlb_kernel::peering::Password;
use moorlb_net::bgp::{PeerSettings, Routes};
use moorlb_net::{Family, Links};
use moorlb_plan::bgp::{Config, api_family};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::monitor::{Ends, Health, Monitor};
use super::password::{Found, PasswordWatch};
use super::path::{Path, uplinks};
use super::status::Status;

/// How long a router gets to read our last words.
const FAREWELL: Duration = Duration::from_millis(500);

/// How long a cause stays in the report while the router only turns us away. BIRD does so for up to five minutes.
const CAUSE_LIFETIME: Duration = Duration::from_secs(330);

#[derive(Clone)]
pub(super) struct Orders {
    pub config: Config,
    pub password: Option<PasswordWatch>,
    pub routes: Arc<Routes>,
    pub stop: Option<Stop>,
}

pub(super) struct Peering {
    inbox: watch::Receiver<Orders>,
    orders: Orders,
    secret: Found,
    links: watch::Receiver<Links>,
    status: Status,
    /// The path last found, and whether it is multihop.
    path: Option<(Path, bool)>,
    /// The error says why BFD cannot run.
    monitor: Option<Result<Monitor, String>>,
    ever_established: bool,
}

/// What a connection is made with, and cannot outlive.
#[derive(Clone, PartialEq)]
struct Terms {
    settings: PeerSettings,
    signed: bool,
    password: Option<Password>,
}

/// How an attempt ended, and how long it was established.
type Outcome = (Failure, Duration);

impl Peering {
    pub(super) fn new(inbox: watch::Receiver<Orders>, links: watch::Receiver<Links>, status: Status) -> Self {
        let orders = inbox.borrow().clone();
        Self {
            inbox,
            orders,
            secret: Found::default(),
            links,
            status,
            path: None,
            monitor: None,
            ever_established: false,
        }
    }

    pub(super) async fn run(mut self) {
        self.catch_up();
        while self.orders.stop.is_none() {
            let terms = self.terms();
            self.status.not_established(PeeringReport::CONNECTING, None);
            self.persist(&terms).await;
            if self.terms().settings != terms.settings {
                self.path.take_if(|_| !terms.same_ends(&self.orders.config.settings));
                self.catch_up();
            }
        }
        if let Some(Ok(monitor)) = self.monitor {
            monitor.stop().await;
        }
    }

    /// Keeps trying for as long as `terms` hold.
    async fn persist(&mut self, terms: &Terms) {
        let mut backoff = Backoff::new(rand::random());
        let mut cause: Option<(Failure, Instant)> = None;
        while self.interruption(terms).is_none() {
            let Some((failure, uptime)) = self.attempt(terms).await else { return };
            cause.take_if(|(_, seen)| !uptime.is_zero() || seen.elapsed() > CAUSE_LIFETIME);
            if failure.names_a_cause() {
                cause = Some((failure.clone(), Instant::now()));
            }
            self.status.not_established(PeeringReport::DOWN, Some(cause.as_ref().map_or(&failure, |(cause, _)| cause)));

            let until = Instant::now() + backoff.after(uptime, self.orders.config.retry_limit);
            let outlook = |this: &Self| (uplinks(&terms.settings, &this.links.borrow()), this.secret.problem.clone());
            let (before, was_up) = (outlook(self), self.health().up);
            while self.interruption(terms).is_none() {
                tokio::select! {
                    () = sleep_until(Some(until)) => break,
                    () = self.news() => {}
                }
                if outlook(self) != before || (self.health().up && !was_up) {
                    backoff.reset();
                    break;
                }
            }
        }
    }

    /// `None` if it was interrupted.
    async fn attempt(&mut self, terms: &Terms) -> Option<Outcome> {
        let failed = |failure| Some((failure, Duration::ZERO));
        while terms.signed && terms.password.is_none() {
            if let Some(problem) = &self.secret.problem {
                return failed(Failure::NoPassword(problem.clone()));
            }
            self.news().await;
            if self.interruption(terms).is_some() {
                return None;
            }
        }
        let links = self.links.borrow().clone();
        let path = match self.meanwhile(terms, Path::find(&terms.settings, &links)).await? {
            Ok(path) => path,
            Err(failure) => {
                // BFD between these addresses is then the other speaker's too.
                self.path.take_if(|_| matches!(failure, Failure::AddressTaken { .. }));
                self.catch_up();
                return failed(failure);
            }
        };
        let local = Local::new(&terms.settings, path.local.ip(), &links);
        self.path = Some((path, local.multihop));
        self.catch_up();
        match self.meanwhile(terms, path.connect(&terms.settings, terms.password.as_ref())).await? {
            Ok(stream) => {
                Some(self.talk(terms, stream, local).await).filter(|(failure, _)| *failure != Failure::Stopped)
            }
            Err(failure) => failed(failure),
        }
    }

    async fn talk(&mut self, terms: &Terms, mut stream: TcpStream, local: Local) -> Outcome {
        let (settings, routes) = (terms.settings.clone(), self.orders.routes.clone());
        let mut connection = Connection::new(settings, local, !self.ever_established, routes, Instant::now());
        let (mut reader, mut writer) = stream.split();
        let (mut input, mut output, mut written) = (vec![0; 16 << 10], Vec::new(), 0);
        let (mut established, mut bfd_failures) = (None, self.health().failures);
        let failure = loop {
            if written == output.len() {
                (output, written) = (connection.poll_transmit(Instant::now()).unwrap_or_default(), 0);
            }
            match connection.state() {
                State::Closed(failure) => break failure.clone(),
                State::Established => {
                    established.get_or_insert_with(Instant::now);
                    self.ever_established = true;
                    self.report_established(&connection);
                }
                _ => {}
            }
            tokio::select! {
                // Input comes before the clock, so that a thread that was kept waiting does not blame the router.
                biased;
                () = self.news() => {
                    connection.set_routes(self.orders.routes.clone());
                    connection.set_next_hops(Local::new(&terms.settings, local.address, &self.links.borrow()).next_hops);
                    let failures = self.health().failures;
                    let bfd_down = failures > std::mem::replace(&mut bfd_failures, failures) && established.is_some();
                    if let Some(why) = self.interruption(terms).or(bfd_down.then_some(Stop::BfdDown)) {
                        connection.stop(why);
                    }
                }
                result = writer.write(&output[written..]), if written < output.len() => match result {
                    Ok(length) => written += length,
                    // What the router said before it hung up is still to be read.
                    Err(_) => written = output.len(),
                },
                result = reader.read(&mut input) => match result {
                    Ok(length @ 1..) => connection.handle_input(&input[..length], Instant::now()),
                    _ => connection.handle_disconnect(),
                },
                () = sleep_until(connection.deadline()) => {}
            }
            connection.handle_timeout(Instant::now());
        };
        output.extend(connection.poll_transmit(Instant::now()).unwrap_or_default());
        // Closing with input unread would send a reset, which can overtake our NOTIFICATION.
        let farewell = async {
            writer.write_all(&output[written..]).await?;
            writer.shutdown().await?;
            tokio::io::copy(&mut reader, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(FAREWELL, farewell).await;
        (failure, established.map_or(Duration::ZERO, |since| since.elapsed()))
    }

    /// Runs `work` to its end, unless `terms` stop holding first.
    async fn meanwhile<T>(&mut self, terms: &Terms, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        while self.interruption(terms).is_none() {
            tokio::select! {
                result = &mut work => return Some(result),
                () = self.news() => {}
            }
        }
        None
    }

    /// Waits for a change of orders, password, links or BFD. It is safe to cancel.
    async fn news(&mut self) {
        let (password, monitor) =
            (self.orders.password.as_mut(), self.monitor.as_mut().and_then(|one| one.as_mut().ok()));
        let password = futures::future::OptionFuture::from(password.map(PasswordWatch::changed));
        let monitor = futures::future::OptionFuture::from(monitor.map(Monitor::changed));
        let abandoned = tokio::select! {
            changed = self.inbox.changed() => changed.is_err(),
            Ok(()) = self.links.changed() => false,
            Some(()) = password => false,
            Some(()) = monitor => false,
        };
        self.orders = self.inbox.borrow_and_update().clone();
        if abandoned {
            self.orders.stop.get_or_insert(Stop::Restart);
        }
        self.catch_up();
    }

    /// Makes the password, BFD and the report follow the orders and the path.
    fn catch_up(&mut self) {
        let found = self.orders.password.as_mut().map(PasswordWatch::found);
        // While another Secret is being read, the old password stands in: it may well be the same.
        self.secret = found.map_or_else(Found::default, |found| Found {
            password: found.password.or(self.secret.password.take()),
            problem: found.problem,
        });
        let wanted = self.path.zip(self.orders.config.bfd);
        match (wanted.map(|((path, multihop), bfd)| (Ends::new(path, multihop, &bfd), bfd)), &self.monitor) {
            (Some((ends, bfd)), Some(Ok(monitor))) if monitor.ends == ends => monitor.configure(bfd),
            (wanted, _) => self.monitor = wanted.map(|(ends, bfd)| Monitor::start(ends, bfd)),
        }
        self.status.edit(|entry| {
            entry.source_address = self.path.map(|(path, _)| path.local.ip().to_string());
            entry.bfd = self.orders.config.bfd.map(|_| if self.health().up { "Up" } else { "Down" }.to_owned());
        });
    }

    fn terms(&self) -> Terms {
        let Config { settings, password, .. } = &self.orders.config;
        Terms { settings: settings.clone(), signed: password.is_some(), password: self.secret.password.clone() }
    }

    /// Why a connection made with `terms` must end now.
    fn interruption(&self, terms: &Terms) -> Option<Stop> {
        let moved = !terms.same_ends(&self.orders.config.settings);
        self.orders.stop.or((self.terms() != *terms).then_some(if moved { Stop::Removed } else { Stop::Reconfigured }))
    }

    fn health(&self) -> Health {
        self.monitor.iter().flatten().map(Monitor::health).next().unwrap_or_default()
    }

    fn report_established(&self, connection: &Connection) {
        let Orders { config, routes, .. } = &self.orders;
        let mut warnings = Vec::from_iter(self.secret.problem.clone());
        // IPv4 sorts first.
        let ends = [routes.first_key_value(), routes.last_key_value()];
        for family in config.settings.families.iter().copied().filter(|family| !connection.carries(*family)) {
            if ends.iter().flatten().any(|(prefix, _)| Family::of(prefix.addr()) == family) {
                warnings.push(match connection.negotiated(family) {
                    true => {
                        format!("{family} routes are not sent, because the peering's interface has no {family} address")
                    }
                    false => format!("the router takes no {family} routes; enable them there, or set spec.families"),
                });
            }
        }
        if config.settings.restart_seconds.is_some() && !connection.restarts_gracefully() {
            warnings.push("the router does not offer graceful restart; enable it there".to_owned());
        }
        match (&self.monitor, self.path) {
            (Some(Err(why)), _) => warnings.push(why.clone()),
            (Some(Ok(monitor)), Some((_, multihop))) if !monitor.health().up => {
                let kind = if multihop { "multihop" } else { "single-hop" };
                warnings.push(format!("BFD is not up; enable {kind} BFD for this node on the router"));
            }
            _ => {}
        }
        self.status.edit(|entry| {
            PeeringReport::ESTABLISHED.clone_into(&mut entry.state);
            entry.families =
                Family::BOTH.into_iter().filter(|family| connection.carries(*family)).map(api_family).collect();
            entry.prefixes = connection.announced() as i64;
            entry.graceful_restart = connection.restarts_gracefully();
            entry.warnings = warnings;
        });
    }
}

impl Terms {
    fn same_ends(&self, other: &PeerSettings) -> bool {
        (&self.settings.target, self.settings.source) == (&other.target, other.source)
    }
}

/// For ever, if there is no deadline.
pub(super) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
