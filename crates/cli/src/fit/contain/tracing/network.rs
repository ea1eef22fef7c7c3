//! The job's connections. It may download, and talk to itself. It reaches no other server, here or elsewhere,
//! and its own servers listen only on loopback.

use super::files::error;
use super::tracee::Tracee;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The agent looks up this path just before an HTTP client connects. It has limited that client's requests to reads.
pub const HTTP_PERMIT: &[u8] = b"/proc/memwarden-http";
const DNS_PORT: u16 = 53;
/// With these options, `curl` and `wget` send data.
const SENDING_OPTIONS: [&str; 9] =
    ["--data", "--form", "--upload", "--request", "--json", "--config", "--post", "--method", "--body"];
const SENDING_LETTERS: [char; 5] = ['d', 'F', 'T', 'X', 'K'];

/// Maps each port that the job asked for to the free one that it got, since another job may be using the former.
#[derive(Clone, Default)]
pub struct Ports(Arc<Mutex<HashMap<u16, u16>>>);

impl Ports {
    fn all(&self) -> MutexGuard<'_, HashMap<u16, u16>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn real(&self, asked: u16) -> Option<u16> {
        self.all().get(&asked).copied()
    }

    fn asked(&self, real: u16) -> Option<u16> {
        self.all().iter().find(|(asked, got)| **got == real && **asked != real).map(|it| *it.0)
    }
}

#[derive(Default)]
pub struct Network {
    pub ports: Ports,
    /// Ports on which a socket takes only IPv6.
    ipv6_only: HashSet<u16>,
    /// Threads that may make one connection.
    permits: HashSet<i32>,
    refused: BTreeSet<SocketAddr>,
}

/// From a `sockaddr_in` or a `sockaddr_in6`.
pub fn parse(address: &[u8]) -> Option<SocketAddr> {
    let ip: IpAddr = match i32::from(u16::from_ne_bytes(*address.first_chunk()?)) {
        libc::AF_INET => (*address.get(4..)?.first_chunk::<4>()?).into(),
        libc::AF_INET6 => (*address.get(8..)?.first_chunk::<16>()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(*address.get(2..)?.first_chunk()?)))
}

/// Puts the port and the IP address into a `sockaddr_in` or a `sockaddr_in6`.
pub fn write(to: SocketAddr, address: &mut [u8]) {
    address[2..4].copy_from_slice(&to.port().to_be_bytes());
    match (i32::from(u16::from_ne_bytes([address[0], address[1]])), to.ip()) {
        (libc::AF_INET, IpAddr::V4(ip)) => address[4..8].copy_from_slice(&ip.octets()),
        (libc::AF_INET, IpAddr::V6(_)) => address[4..8].copy_from_slice(&Ipv4Addr::LOCALHOST.octets()),
        (_, IpAddr::V4(ip)) => address[8..24].copy_from_slice(&ip.to_ipv6_mapped().octets()),
        (_, IpAddr::V6(ip)) => address[8..24].copy_from_slice(&ip.octets()),
    }
}

/// Duplicates one of the job's sockets. `None` if the kernel doesn't allow that.
fn borrow(tracee: Tracee, socket: i32) -> Option<OwnedFd> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", tracee.0)).ok()?;
    let process =
        status.lines().find_map(|it| it.strip_prefix("Tgid:")?.trim().parse().ok()).and_then(Pid::from_raw)?;
    let process = rustix::process::pidfd_open(process, PidfdFlags::empty()).ok()?;
    rustix::process::pidfd_getfd(process, socket, PidfdGetfdFlags::empty()).ok()
}

/// Connecting a UDP socket sends nothing, and programs do it to learn their own address.
pub fn is_udp(tracee: Tracee, socket: i32) -> bool {
    let mut name = [0u8; 16];
    rustix::fs::getxattr(tracee.link_to(socket), "system.sockprotoname", &mut name).is_ok() && name.starts_with(b"UDP")
}

/// Finds a port that is free on every address. The socket used to find it never listens.
fn free_port() -> io::Result<u16> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))?;
    Ok(SocketAddr::try_from(rustix::net::getsockname(&socket)?)?.port())
}

fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || UdpSocket::bind((ip, 0)).is_ok()
}

fn only_downloads(tracee: Tracee) -> bool {
    let command = std::fs::read(format!("/proc/{}/cmdline", tracee.0)).unwrap_or_default();
    let command = String::from_utf8_lossy(&command);
    let mut words = command.split('\0');
    let program = words.next().map(memwarden_judge::common::text::file_name).unwrap_or_default();
    let sends = |word: &str| match word.strip_prefix('-') {
        Some(long) if long.starts_with('-') => SENDING_OPTIONS.iter().any(|it| word.starts_with(it)),
        letters => program == "curl" && letters.is_some_and(|it| it.contains(SENDING_LETTERS)),
    };
    ["curl", "wget"].contains(&program) && !words.any(sends)
}

impl Network {
    pub fn permit(&mut self, tracee: Tracee) {
        self.permits.insert(tracee.0);
    }

    /// The address to bind in place of one with this port.
    pub fn bind(&mut self, tracee: Tracee, socket: i32, port: u16) -> io::Result<SocketAddr> {
        let free = self.ports.real(port).map_or_else(free_port, Ok)?;
        self.ports.all().extend([(if port == 0 { free } else { port }, free), (free, free)]);
        if borrow(tracee, socket).is_some_and(|it| rustix::net::sockopt::ipv6_v6only(it) == Ok(true)) {
            self.ipv6_only.insert(free);
            return Ok((Ipv6Addr::LOCALHOST, free).into());
        }
        Ok((Ipv4Addr::LOCALHOST, free).into())
    }

    /// A socket's own address with the port that the job asked for, if it was given another. PyTorch's store checks
    /// that the two agree.
    pub fn own_address(&self, tracee: Tracee, socket: i32) -> Option<Vec<u8>> {
        let real = rustix::net::getsockname(borrow(tracee, socket).filter(|_| !is_udp(tracee, socket))?).ok()?;
        // SAFETY: the address has that many bytes.
        let mut address =
            unsafe { std::slice::from_raw_parts(real.as_ptr().cast::<u8>(), real.addr_len() as usize) }.to_vec();
        let asked = self.ports.asked(parse(&address)?.port())?;
        address[2..4].copy_from_slice(&asked.to_be_bytes());
        Some(address)
    }

    /// The address to connect to.
    pub fn connect(&mut self, tracee: Tracee, to: SocketAddr) -> io::Result<SocketAddr> {
        let has_permit = self.permits.remove(&tracee.0);
        match self.ports.real(to.port()).filter(|_| is_local(to.ip())) {
            Some(own) if to.is_ipv6() && self.ipv6_only.contains(&own) => Ok((Ipv6Addr::LOCALHOST, own).into()),
            Some(own) => Ok((Ipv4Addr::LOCALHOST, own).into()),
            _ if has_permit || to.port() == DNS_PORT || only_downloads(tracee) => Ok(to),
            _ => {
                self.refused.insert(to);
                Err(error(libc::ECONNREFUSED))
            }
        }
    }

    /// The refused addresses, except the job's own servers, which a rank may try before they have started.
    pub fn refused(&self) -> Vec<String> {
        let is_own = |it: &&SocketAddr| self.ports.real(it.port()).is_some() && is_local(it.ip());
        self.refused.iter().filter(|it| !is_own(it) && it.port() != 0).map(SocketAddr::to_string).collect()
    }
}
