//! Structured logs on standard error.

use std::io::{self, IsTerminal};

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// error, warn, info, debug or trace
    #[arg(long, global = true, env = "MOORLB_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
    /// One line of text, or one JSON object, for each record
    #[arg(long, global = true, env = "MOORLB_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

pub(crate) fn start(options: &Options) {
    // Libraries log the errors that they return, and we report those in our own words.
    let libraries = if options.log_level == Level::TRACE { LevelFilter::DEBUG } else { LevelFilter::OFF };
    let filter = Targets::new().with_default(libraries).with_target("moorlb", options.log_level);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let logs = tracing_subscriber::registry().with(filter);
    match options.log_format {
        Format::Text => logs.with(lines.with_ansi(io::stderr().is_terminal())).init(),
        Format::Json => logs.with(lines.json().flatten_event(true)).init(),
    }
}
