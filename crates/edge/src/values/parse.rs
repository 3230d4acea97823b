//! The format of k3d's `values.yaml`.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs, io};

use moorlb_net::{Port, Protocol, read_text};
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

const MOST_MIB: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Values {
    /// Each port's distinct host names or addresses.
    pub ports: BTreeMap<Port, Vec<String>>,
    /// `settings.workerConnections`.
    pub connections_per_thread: Option<usize>,
    /// `settings.defaultProxyTimeout`.
    pub idle_timeout: Option<Duration>,
    /// What was ignored or guessed, each with its line.
    warnings: Vec<String>,
    has_settings: bool,
    text: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ValuesError {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{} line {line}: {problem}", path.display())]
    Invalid { path: PathBuf, line: u64, problem: String },
}

/// A line number and what is wrong there.
type Problem = (u64, String);

#[derive(Deserialize)]
struct Document {
    ports: Option<Entries<Option<Vec<Spanned<String>>>>>,
    settings: Option<Entries<Value>>,
}

/// A YAML mapping in file order, with each key's place.
struct Entries<V>(Vec<(Spanned<String>, V)>);

impl Values {
    pub fn read(path: &Path) -> Result<Self, ValuesError> {
        let text = fs::File::open(path).and_then(|file| read_text(file, MOST_MIB));
        let text = text.map_err(|cause| ValuesError::Unreadable { path: path.into(), cause })?;
        Self::parse(&text).map_err(|(line, problem)| ValuesError::Invalid { path: path.into(), line, problem })
    }

    pub fn log_warnings(&self, path: &Path) {
        for warning in &self.warnings {
            tracing::warn!("{}: {warning}", path.display());
        }
    }

    /// Refuses a file that is valid YAML only because it was cut at a lucky place.
    ///
    /// k3d writes `settings` last, so a file that lost both them and backends was cut. So was one that stops in the
    /// middle of a line of the previous file.
    pub(super) fn unless_cut_short(self, previous: &Self, path: &Path) -> Result<Self, ValuesError> {
        let kept = |(port, names): (&Port, &Vec<String>)| {
            self.ports.get(port).is_some_and(|now| names.iter().all(|name| now.contains(name)))
        };
        let lost_its_end = previous.has_settings && !self.has_settings && !previous.ports.iter().all(kept);
        let rest = previous.text.strip_prefix(&self.text).filter(|_| !self.text.ends_with('\n'));
        if !lost_its_end && rest.is_none_or(|rest| rest.is_empty() || rest.starts_with('\n')) {
            return Ok(self);
        }
        let problem = "the file seems cut short; if it is whole, end it with a line break and keep `settings: {}`";
        Err(ValuesError::Invalid { path: path.into(), line: self.text.lines().count() as u64, problem: problem.into() })
    }

    fn parse(text: &str) -> Result<Self, Problem> {
        // Text from a web page is indented with no-break spaces.
        let text = text.replace('\u{a0}', " ");
        let malformed = |error| syntax(&error, &text);
        let no_ports = || (text.lines().count().max(1) as u64, "there is no `ports` section".to_owned());
        let document = serde_saphyr::from_str::<Option<Document>>(&text).map_err(malformed)?.ok_or_else(no_ports)?;
        let mut values = Self { has_settings: document.settings.is_some(), ..Self::default() };
        for (key, _) in serde_saphyr::from_str::<Entries<IgnoredAny>>(&text).map_err(malformed)?.0 {
            if !["ports", "settings"].contains(&key.value.as_str()) {
                let problem =
                    format!("{:?} is not `ports` or `settings`; check its spelling and indentation", key.value);
                return Err((line(&key), problem));
            }
        }
        for (key, names) in document.ports.ok_or_else(no_ports)?.0 {
            let port = values.port(&key)?;
            let known = values.ports.entry(port).or_default();
            for name in names.iter().flatten() {
                let name = host(name)?;
                if !known.contains(&name) {
                    known.push(name);
                }
            }
        }
        for (key, value) in document.settings.into_iter().flat_map(|settings| settings.0) {
            values.set(&key, &value)?;
        }
        Ok(Self { text, ..values })
    }

    fn port(&mut self, key: &Spanned<String>) -> Result<Port, Problem> {
        let (number, protocol) = key.value.split_once(['.', '/']).unwrap_or((&key.value, "tcp"));
        let number = number.trim().parse().ok().filter(|number| *number != 0).ok_or_else(|| {
            (line(key), format!("{:?} is not a port from 1 to 65535 with its protocol, such as 80.tcp", key.value))
        })?;
        // k3d's own proxy takes anything but UDP for TCP.
        let protocol = protocol.parse().ok().filter(|protocol| *protocol != Protocol::Sctp).unwrap_or_else(|| {
            self.warnings.push(format!("line {}: {protocol:?} is not tcp or udp, and is served as TCP", line(key)));
            Protocol::Tcp
        });
        Ok(Port { protocol, number })
    }

    fn set(&mut self, key: &Spanned<String>, value: &Value) -> Result<(), Problem> {
        // Zero means unset, as it does to k3d.
        let number = || {
            let number = match value {
                Value::Null => Some(0),
                Value::String(text) => text.trim().parse().ok(),
                other => other.as_u64().and_then(|number| u32::try_from(number).ok()),
            };
            let problem = || (line(key), format!("settings.{} is {value}, not a whole number such as 600", key.value));
            number.map(|number| (number > 0).then_some(number)).ok_or_else(problem)
        };
        match key.value.to_ascii_lowercase().as_str() {
            "workerconnections" => self.connections_per_thread = number()?.map(|count| count as usize),
            "defaultproxytimeout" => self.idle_timeout = number()?.map(|seconds| Duration::from_secs(seconds.into())),
            _ => self.warnings.push(format!("line {}: the setting {:?} is unknown and ignored", line(key), key.value)),
        }
        Ok(())
    }
}

fn host(name: &Spanned<String>) -> Result<String, Problem> {
    let text = name.value.trim();
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_name || text.parse::<IpAddr>().is_ok() {
        return Ok(text.to_owned());
    }
    Err((line(name), format!("{text:?} is not a host name or an address; write one to a line, without a port")))
}

fn line<T>(item: &Spanned<T>) -> u64 {
    item.referenced.line()
}

fn syntax(error: &serde_saphyr::Error, text: &str) -> Problem {
    let message = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let line = error.location().map_or(1, |location| location.line());
    // The parser blames the value before a tab, on the line above.
    let tabbed =
        (1..).zip(text.lines()).find(|(at, text)| *at >= line && text.trim_start_matches(' ').starts_with('\t'));
    match tabbed.filter(|_| message.contains("tab")) {
        Some((line, _)) => (line, "YAML is indented with spaces, not tabs".into()),
        None => (line, message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem).into()),
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Entries<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder<V>(PhantomData<V>);

        impl<'de, V: Deserialize<'de>> Visitor<'de> for InOrder<V> {
            type Value = Entries<V>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a mapping")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Entries<V>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Entries)
            }
        }

        deserializer.deserialize_map(InOrder(PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const K3D: &str = "\
ports:
  53.udp:
  - k3d-dev-server-0
  6443.tcp:
  - k3d-dev-server-0
  - k3d-dev-server-1
  - k3d-dev-server-0
settings:
  defaultProxyTimeout: 900
  workerConnections: 1030
";

    fn meaning(bytes: &[u8]) -> Values {
        Values { text: String::new(), ..Values::parse(&read_text(bytes, 1).unwrap()).unwrap() }
    }

    #[test]
    fn k3ds_file_reads_with_repeated_names_merged() {
        let values = meaning(K3D.as_bytes());
        assert_eq!(values.ports[&"TCP/6443".parse().unwrap()], ["k3d-dev-server-0", "k3d-dev-server-1"]);
        assert_eq!(values.ports[&"UDP/53".parse().unwrap()], ["k3d-dev-server-0"]);
        assert_eq!((values.connections_per_thread, values.idle_timeout), (Some(1030), Some(Duration::from_secs(900))));
    }

    #[test]
    fn a_file_saved_or_typed_another_way_means_the_same() {
        let texts = [
            K3D.replace('\n', "\r\n"),
            K3D.replace('\n', " # why\n\n"),
            K3D.replace(".udp", ".UDP").replace(".tcp", "/Tcp"),
            K3D.replace(".tcp", "").replace("900", "\"900\""),
            K3D.replace("workerConnections", "workerconnections"),
            K3D.replace(' ', "\u{a0}"),
            K3D.trim_end().to_owned(),
            format!("\u{feff}---\n{K3D}"),
        ];
        let utf16 = format!("\u{feff}{K3D}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1 = [b"# caf\xe9\n", K3D.as_bytes()].concat();
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
            assert_eq!(meaning(&bytes), meaning(K3D.as_bytes()), "{}", String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn each_error_gives_its_line() {
        let cases = [
            (String::new(), 1, "no `ports`"),
            (K3D.replace("6443.tcp", "70000.tcp"), 4, "70000.tcp"),
            (K3D.replace("  6443.tcp", "6443.tcp"), 4, "indentation"),
            (K3D.replace("server-1", "server-1:80"), 6, "without a port"),
            (K3D.replace("900", "15m"), 9, "settings.defaultProxyTimeout"),
            (K3D.replace("1030", "-1"), 10, "settings.workerConnections"),
            (K3D.replace("6443.tcp", "53.udp"), 4, "53.udp"),
            (K3D.replace("  - k3d-dev-server-1", "\t- k3d-dev-server-1"), 6, "not tabs"),
        ];
        for (text, line, words) in cases {
            let problem = Values::parse(&text).unwrap_err();
            assert!(problem.0 == line && problem.1.contains(words), "{problem:?} for\n{text}");
        }
    }

    #[test]
    fn what_k3d_tolerates_is_a_warning() {
        let values = meaning(b"ports:\n  9.sctp: [a]\n  7.tcp: null\nsettings:\n  future: true\n");
        assert_eq!(values.ports.keys().map(Port::to_string).collect::<Vec<_>>(), ["TCP/7", "TCP/9"]);
        assert!(values.warnings[0].starts_with("line 2") && values.warnings[1].starts_with("line 5"));
    }

    #[test]
    fn no_truncation_loses_a_backend_or_shrinks_a_limit() {
        let whole = Values::parse(K3D).unwrap();
        for length in 0..K3D.len() {
            let parsed = Values::parse(&K3D[..length]).ok();
            if let Some(accepted) = parsed.and_then(|cut| cut.unless_cut_short(&whole, Path::new("")).ok()) {
                assert_eq!(accepted.ports, whole.ports, "cut at {length}");
                assert!(matches!(accepted.connections_per_thread, None | Some(1030)), "cut at {length}");
            }
        }
        let edited = Values::parse(&K3D.replace("  - k3d-dev-server-1\n", "")).unwrap();
        assert!(edited.unless_cut_short(&whole, Path::new("")).is_ok());
    }
}
