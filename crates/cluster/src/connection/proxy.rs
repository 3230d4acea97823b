//! Which proxy leads to the API server, by the rules of kubectl, which are Go's.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use ipnet::IpNet;

use crate::error::ProxyError;

const SOCKS_PORT: u16 = 1080;

#[derive(Clone, Debug, Hash)]
pub(super) struct Proxy {
    /// Without the password, so that it can be shown.
    pub(super) address: Uri,
    pub(super) protocol: Protocol,
    /// What to do if it fails.
    remedy: String,
}

/// With the login, if there is one.
#[derive(Clone, Debug, Hash)]
pub(super) enum Protocol {
    Connect(Option<HeaderValue>),
    Socks(Option<(String, String)>),
}

impl Proxy {
    /// `named` is the kubeconfig's `proxy-url`, to which no exception applies.
    pub(super) fn choose(
        server: &Uri,
        named: Option<String>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let is_set = |value: &String| !value.is_empty();
        let either = |name: &str| variable(name).filter(is_set).or(variable(&name.to_lowercase()).filter(is_set));
        let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
        let is_proxied = server.scheme_str() == Some("https")
            && !is_exempt(&host, server.port_u16().unwrap_or(443), &either("NO_PROXY").unwrap_or_default());
        let (url, remedy) = match (named.filter(is_set), either("HTTPS_PROXY")) {
            (Some(url), _) => (url, "correct the kubeconfig's proxy-url".to_owned()),
            (None, Some(url)) if is_proxied => (url, format!("correct HTTPS_PROXY, or add {host} to NO_PROXY")),
            _ => return Ok(None),
        };
        // The URL is not shown, since it may hold a password.
        let (address, protocol) = parse(&url, server)
            .ok_or_else(|| anyhow!("the proxy's URL is not a valid http, https or socks5 one: {remedy}"))?;
        Ok(Some(Self { address, protocol, remedy }))
    }

    pub(super) fn error(&self, cause: &str) -> ProxyError {
        let Self { address, remedy, .. } = self;
        ProxyError(format!("cannot reach the API server through the proxy {address} ({cause}): {remedy}"))
    }
}

fn parse(url: &str, server: &Uri) -> Option<(Uri, Protocol)> {
    let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let parsed = Matcher::builder().all(url).build().intercept(server)?;
    let address = parsed.uri();
    match address.scheme_str()? {
        "http" | "https" => Some((address.clone(), Protocol::Connect(parsed.basic_auth().cloned()))),
        "socks5" | "socks5h" => {
            let address = format!("socks5://{}:{}", address.host()?, address.port_u16().unwrap_or(SOCKS_PORT));
            let login = parsed.raw_auth().map(|(user, password)| (user.to_owned(), password.to_owned()));
            Some((address.parse().ok()?, Protocol::Socks(login)))
        }
        _ => None,
    }
}

/// The libraries have other rules: kube's refuses a trailing comma, and hyper's knows no ports and no `*.`.
fn is_exempt(host: &str, port: u16, no_proxy: &str) -> bool {
    let ip = host.parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    let matches = |entry: &str| {
        if let Ok(network) = entry.parse::<IpNet>() {
            return ip.is_some_and(|ip| network.contains(&ip));
        }
        let name = match entry.rsplit_once(':').filter(|_| entry.parse::<IpAddr>().is_err()) {
            Some((_, only)) if only != port.to_string() => return false,
            Some((name, _)) => name.trim_matches(['[', ']']),
            None => entry,
        };
        match (ip, name.strip_prefix("*.").or(name.strip_prefix('.'))) {
            (Some(ip), _) => name.parse() == Ok(ip),
            (None, Some(domain)) => host.ends_with(&format!(".{domain}")),
            (None, None) => host == name || host.ends_with(&format!(".{name}")),
        }
    };
    let entries = no_proxy.to_lowercase();
    let mut entries = entries.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    host == "localhost" || ip.is_some_and(|ip| ip.is_loopback()) || entries.any(|entry| entry == "*" || matches(entry))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, named: Option<&str>, proxy: &str, no_proxy: &str) -> Result<Option<String>> {
        let variable = |name: &str| match name {
            "https_proxy" => Some(proxy.to_owned()),
            "NO_PROXY" => Some(no_proxy.to_owned()),
            _ => None,
        };
        let proxy = Proxy::choose(&server.parse().unwrap(), named.map(str::to_owned), variable)?;
        Ok(proxy.map(|proxy| proxy.address.to_string()))
    }

    #[test]
    fn exceptions_are_read_as_go_reads_them() {
        let cases = [
            ("localhost:6443", "", true),
            ("127.0.0.2:6443", "", true),
            ("[::1]:6443", "", true),
            ("192.0.2.2:6443", "", false),
            ("192.0.2.2:6443", "a, *", true),
            ("192.0.2.2:6443", "<local>,, 192.0.2.1/24 ,", true),
            ("192.0.2.2:6443", "192.0.3.0/24,.2.2,192.0.2.2:443", false),
            ("192.0.2.2:6443", "192.0.2.2:6443", true),
            ("[2001:db8::2]:6443", "2001:DB8:0::2", true),
            ("[2001:db8::2]:6443", "[2001:db8::2]:6443", true),
            ("[2001:db8::2]:6443", "2001:db8::/64", true),
            ("API.example.com", "example.com:443", true),
            ("api.example.com", "*.example.com", true),
            ("api.example.com", ".example.com", true),
            ("example.com", "Example.com", true),
            ("example.com", ".example.com,ample.com,example.com:6443", false),
        ];
        for (server, no_proxy, is_direct) in cases {
            let proxy = chosen(&format!("https://{server}"), None, "proxy:3128", no_proxy).unwrap();
            assert_eq!(proxy.is_none(), is_direct, "{server} with {no_proxy}");
        }
    }

    #[test]
    fn the_kubeconfigs_proxy_has_no_exceptions() {
        let proxy = chosen("https://localhost", Some("socks5://me:secret@jump"), "http://other", "*").unwrap();
        assert_eq!(proxy.as_deref(), Some("socks5://jump:1080/"));
    }

    #[test]
    fn a_bad_url_matters_only_where_it_is_used_and_is_not_shown() {
        let said = chosen("https://api", None, "ftp://me:secret@proxy", "").unwrap_err().to_string();
        assert!(said.contains("HTTPS_PROXY") && !said.contains("secret"), "{said}");
        assert_eq!(chosen("https://api", None, "ftp://me:secret@proxy", "api").unwrap(), None);
    }
}
