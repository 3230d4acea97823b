//! Structured logs on standard error.

use std::fmt;
use std::io::{self, IsTerminal, Write};

use clap::{Args, ValueEnum};
use moorlb_net::escape;
use tracing::Level;
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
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
    let lines = tracing_subscriber::fmt::layer().with_target(false);
    let logs = tracing_subscriber::registry().with(filter);
    match options.log_format {
        Format::Text => logs
            .with(lines.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).fmt_fields(EscapedFields))
            .init(),
        Format::Json => logs.with(lines.with_writer(|| EscapedJson).json().flatten_event(true)).init(),
    }
}

/// Escapes all of a line of text but its time and level, which have colours.
struct EscapedFields;

impl<'a> FormatFields<'a> for EscapedFields {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'a>, fields: R) -> fmt::Result {
        let mut text = String::new();
        DefaultFields::new().format_fields(Writer::new(&mut text), fields)?;
        writer.write_str(&escape::line(&text))
    }
}

/// Standard error, for whole records. JSON itself escapes only the first 32 control codes.
struct EscapedJson;

impl Write for EscapedJson {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(escape::text(&String::from_utf8_lossy(record)).as_bytes()).map(|()| record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
