//! The address of a server: `ssh://USER@HOST:PORT`.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    pub user: String,
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl Remote {
    /// The server for a host: the one that it had, while that is listed. Otherwise hosts spread evenly,
    /// and a name gets the same one whatever the order of the list.
    pub fn choose<'a>(listed: &'a [Self], host: &str, former: Option<&str>) -> Option<&'a Self> {
        listed.iter().max_by_key(|remote| {
            let weight = ring::digest::digest(&ring::digest::SHA256, format!("{host} {remote}").as_bytes());
            (former == Some(&remote.to_string()), weight.as_ref().to_vec())
        })
    }

    /// `HOST:PORT`.
    pub fn address(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

impl FromStr for Remote {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |what: &str| format!("{what}; write it as ssh://USER@HOST:PORT");
        let rest = text.trim().strip_prefix("ssh://").ok_or_else(|| wrong("it does not start with ssh://"))?;
        let (user, address) = rest
            .trim_end_matches('/')
            .rsplit_once('@')
            .filter(|(user, _)| !user.is_empty())
            .ok_or_else(|| wrong("it names no user"))?;
        let (host, port) = match address.strip_prefix('[').map(|rest| rest.split_once(']')) {
            Some(parts) => parts.ok_or_else(|| wrong("its bracket is not closed"))?,
            None => address.split_at(address.find(':').unwrap_or(address.len())),
        };
        if host.is_empty() || rest.contains(char::is_whitespace) || user.contains(':') || address.contains('/') {
            return Err(wrong("it must have a host, and no password, path or space"));
        }
        let port = match port.strip_prefix(':').map(str::parse) {
            None if port.is_empty() => 22,
            Some(Ok(port @ 1..)) => port,
            _ => return Err(wrong("its port is not a number from 1 to 65535 (an IPv6 address needs brackets)")),
        };
        Ok(Self { user: user.to_owned(), host: host.to_ascii_lowercase(), port })
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "ssh://{}@{}", self.user, self.address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_spread_evenly_and_only_those_of_a_removed_server_move() {
        let servers: Vec<Remote> = (0..4).map(|number| format!("ssh://a@logs-{number}").parse().unwrap()).collect();
        let mut counts = [0; 4];
        for host in (0..4000).map(|number| format!("node-{number}")) {
            let chosen = Remote::choose(&servers, &host, None).unwrap();
            counts[servers.iter().position(|server| server == chosen).unwrap()] += 1;
            assert!(*chosen == servers[0] || Remote::choose(&servers[1..], &host, None) == Some(chosen));
            assert_eq!(Remote::choose(&servers, &host, Some("ssh://a@logs-2:22")), Some(&servers[2]));
        }
        assert!(counts.iter().all(|count| (900..1100).contains(count)), "{counts:?}");
    }

    #[test]
    fn addresses_parse_or_say_why_not() {
        for (text, normal) in
            [("ssh://a@Logs.example", "ssh://a@logs.example:22"), ("ssh://a@[::1]:2222/", "ssh://a@[::1]:2222")]
        {
            assert_eq!(text.parse::<Remote>().unwrap().to_string(), normal);
        }
        for (text, cause) in [
            ("a@b", "ssh://"),
            ("ssh://b:22", "user"),
            ("ssh://a@b:0", "port"),
            ("ssh://a@fe80::1", "brackets"),
            ("ssh://a:pw@b", "password"),
        ] {
            assert!(text.parse::<Remote>().unwrap_err().contains(cause), "{text}");
        }
    }
}
