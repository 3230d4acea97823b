//! The PROXY protocol header, which tells a backend who the client is.

use std::io;
use std::net::SocketAddr;

use moorlb_net::ProxyProtocol;
use ppp::{v1, v2};

pub(super) fn encode(version: ProxyProtocol, client: SocketAddr, frontend: SocketAddr) -> io::Result<Vec<u8>> {
    match version {
        ProxyProtocol::Off => Ok(Vec::new()),
        ProxyProtocol::V1 => Ok(v1::Addresses::from((client, frontend)).to_string().into_bytes()),
        ProxyProtocol::V2 => {
            let command = v2::Version::Two | v2::Command::Proxy;
            v2::Builder::with_addresses(command, v2::Protocol::Stream, (client, frontend)).build()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(version: ProxyProtocol, client: &str, frontend: &str) -> Vec<u8> {
        encode(version, client.parse().unwrap(), frontend.parse().unwrap()).unwrap()
    }

    #[test]
    fn version_one_is_a_line_of_text() {
        let v4 = header(ProxyProtocol::V1, "198.51.100.7:4000", "192.0.2.1:80");
        assert_eq!(v4, b"PROXY TCP4 198.51.100.7 192.0.2.1 4000 80\r\n");
        let v6 = header(ProxyProtocol::V1, "[2001:db8::7]:4000", "[2001:db8::1]:80");
        assert_eq!(v6, b"PROXY TCP6 2001:db8::7 2001:db8::1 4000 80\r\n");
    }

    #[test]
    fn version_two_is_binary() {
        let bytes = header(ProxyProtocol::V2, "198.51.100.7:4000", "192.0.2.1:80");
        assert_eq!(bytes[..12], *b"\r\n\r\n\0\r\nQUIT\n");
        assert_eq!(bytes[12..], [0x21, 0x11, 0, 12, 198, 51, 100, 7, 192, 0, 2, 1, 0x0f, 0xa0, 0, 80]);
    }
}
