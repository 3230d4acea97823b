//! The clients and the backends. Any failed or short exchange ends the benchmark.

use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::{Duration, Instant};

use moorlb_lab::Host;
use moorlb_lab::stats::Samples;
use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

pub(super) const BACKEND: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 10);
/// Answers one request and closes.
pub(super) const SINGLE_PORT: u16 = 9001;
/// Answers requests until the client leaves.
pub(super) const REQUEST_PORT: u16 = 9002;
/// Sends without end.
pub(super) const BULK_PORT: u16 = 9003;

pub(super) const REQUEST: [u8; 128] = [b'q'; 128];
pub(super) const RESPONSE: [u8; 512] = [b'r'; 512];
const CLIENTS_PER_THREAD: usize = 32;
const STREAMS_PER_THREAD: usize = 4;
const CHUNK: usize = 256 * 1024;

pub(super) struct Load {
    runtime: Runtime,
    threads: usize,
}

#[derive(Default)]
pub(super) struct Outcome {
    /// Connections, requests or bytes.
    pub(super) count: f64,
    /// In seconds.
    pub(super) latencies: Samples,
    elapsed: Duration,
}

/// One client's count and latencies.
type Tally = (usize, Vec<f64>);

impl Outcome {
    pub(super) fn rate(&self) -> f64 {
        self.count / self.elapsed.as_secs_f64()
    }
}

impl Load {
    pub(super) fn start(host: &Host, processors: Range<usize>) -> Self {
        let threads = processors.len();
        let runtime = host.enter(|| {
            super::pin(processors);
            let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
            for port in [SINGLE_PORT, REQUEST_PORT, BULK_PORT] {
                runtime.spawn(serve(runtime.block_on(TcpListener::bind((BACKEND, port)))?, port));
            }
            io::Result::Ok(runtime)
        });
        Self { runtime: runtime.expect("the backends start"), threads }
    }

    pub(super) fn connections(&self, proxy: Ipv4Addr, period: Duration) -> Outcome {
        self.drive(CLIENTS_PER_THREAD, period, move |end| async move {
            let mut count = 0;
            while Instant::now() < end {
                let mut stream = TcpStream::connect((proxy, SINGLE_PORT)).await?;
                ask(&mut stream).await?;
                assert_eq!(stream.read(&mut [0]).await?, 0, "the response is too long");
                count += 1;
            }
            Ok((count, Vec::new()))
        })
    }

    pub(super) fn requests(&self, proxy: Ipv4Addr, period: Duration) -> Outcome {
        self.drive(CLIENTS_PER_THREAD, period, move |end| async move {
            let mut stream = TcpStream::connect((proxy, REQUEST_PORT)).await?;
            let (mut latencies, mut asked) = (Vec::new(), Instant::now());
            while asked < end {
                ask(&mut stream).await?;
                let answered = Instant::now();
                latencies.push((answered - asked).as_secs_f64());
                asked = answered;
            }
            Ok((latencies.len(), latencies))
        })
    }

    pub(super) fn bulk(&self, proxy: Ipv4Addr, period: Duration) -> Outcome {
        self.drive(STREAMS_PER_THREAD, period, move |end| async move {
            let stream = TcpStream::connect((proxy, BULK_PORT)).await?;
            let (mut count, mut buffer) = (0, vec![0; 4 * CHUNK]);
            while Instant::now() < end {
                // Discarding in the kernel keeps the client from being the limit.
                let discard = || Ok(recv(&stream, &mut buffer[..], RecvFlags::TRUNC)?.1);
                let length = stream.async_io(Interest::READABLE, discard).await?;
                assert_ne!(length, 0, "the stream was cut");
                count += length;
            }
            Ok((count, Vec::new()))
        })
    }

    /// Opens connections that each carry one request and then stay.
    pub(super) fn hold_idle(&self, proxy: Ipv4Addr, count: usize) -> Vec<TcpStream> {
        self.finish(async move {
            let mut streams = Vec::new();
            for _ in 0..count {
                let mut stream = TcpStream::connect((proxy, REQUEST_PORT)).await?;
                ask(&mut stream).await?;
                streams.push(stream);
            }
            Ok(streams)
        })
    }

    fn drive<F>(&self, per_thread: usize, period: Duration, client: impl Fn(Instant) -> F) -> Outcome
    where
        F: Future<Output = io::Result<Tally>> + Send + 'static,
    {
        let start = Instant::now();
        let clients: Vec<_> = (0..per_thread * self.threads).map(|_| client(start + period)).collect();
        let tallies: Vec<Tally> =
            self.finish(async { JoinSet::from_iter(clients).join_all().await.into_iter().collect() });
        Outcome {
            elapsed: start.elapsed(),
            count: tallies.iter().map(|(count, _)| *count as f64).sum(),
            latencies: tallies.into_iter().flat_map(|(_, latencies)| latencies).collect(),
        }
    }

    /// Runs `work` on the runtime's own threads, which are the ones inside the namespace.
    fn finish<T: Send + 'static>(&self, work: impl Future<Output = io::Result<T>> + Send + 'static) -> T {
        self.runtime.block_on(self.runtime.spawn(work)).expect("the clients run").expect("every exchange succeeds")
    }
}

async fn ask(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(&REQUEST).await?;
    receive(stream, RESPONSE.len()).await
}

/// Reads with room to spare, so that Tokio sees the socket drained without another call.
async fn receive(stream: &mut TcpStream, mut length: usize) -> io::Result<()> {
    while length > 0 {
        let count = stream.read(&mut [0; 2 * RESPONSE.len()]).await?;
        length = length.checked_sub(count).filter(|_| count > 0).ok_or(io::ErrorKind::UnexpectedEof)?;
    }
    Ok(())
}

async fn serve(listener: TcpListener, port: u16) {
    loop {
        let (stream, _) = listener.accept().await.expect("the backend accepts");
        tokio::spawn(answer(stream, port));
    }
}

async fn answer(mut stream: TcpStream, port: u16) -> io::Result<()> {
    if port == BULK_PORT {
        let chunk = vec![b'b'; CHUNK];
        loop {
            stream.write_all(&chunk).await?;
            tokio::task::yield_now().await;
        }
    }
    loop {
        receive(&mut stream, REQUEST.len()).await?;
        stream.write_all(&RESPONSE).await?;
        if port == SINGLE_PORT {
            return Ok(());
        }
    }
}
