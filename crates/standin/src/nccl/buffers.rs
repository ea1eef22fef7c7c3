//! What a communicator takes of a device. The rules are those of NCCL 2.22 to 2.30, which connects on first use.

use crate::accounts::Estimate;
use crate::machine::MACHINE;
use std::collections::BTreeSet;

const MIB: u64 = 1 << 20;
/// NCCL allocates through the driver's virtual memory, so even a small table takes this much.
const GRANULE: u64 = 2 * MIB;
/// A channel has three tables on the device, and the communicator has about six more.
const TABLES_PER_CHANNEL: u64 = 3;
const OTHER_TABLES: u64 = 6;
/// A receiver has a buffer for each protocol: LL and LL128 together, and Simple, which `NCCL_BUFFSIZE` sets.
const LOW_LATENCY_BYTES: u64 = 512 * 1024 + 4800 * 1024;
const SIMPLE_BYTES: u64 = 4 * MIB;
/// A lone rank has no link to limit its channels.
const LONE_CHANNELS: u64 = 32;
const PCIE_CHANNELS: u64 = 4;
/// Channels to each peer for sends and receives: over PCIe, and where a network joins some of the ranks.
const PCIE_PEER_CHANNELS: u64 = 2;
const NETWORK_PEER_CHANNELS: u64 = 4;
/// For each channel and direction. All peers on other nodes share it.
const SHARED_NETWORK_BYTES: u64 = 2 * MIB;
/// NCCL reduces in the NVSwitch only for a message of about this size or more.
const MIN_MULTICAST_BYTES: usize = 1 << 20;

/// What a call has NCCL set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Connection {
    Channels,
    Ring,
    /// NCCL may choose it for an all-reduce.
    Tree,
    Multicast,
    Send(usize),
    Receive(usize),
    Network,
}

/// The machine and the settings that NCCL would find.
#[derive(Clone, Copy)]
struct Topology {
    ranks: usize,
    local_ranks: usize,
    nvlinks: u64,
    capability: i32,
    has_multicast: bool,
    channel_limits: (u64, u64),
    simple_bytes: u64,
}

impl Topology {
    fn of(ranks: usize) -> Self {
        let setting = |name: &str| std::env::var(format!("NCCL_{name}")).ok()?.trim().parse::<u64>().ok();
        let nvlinks = if setting("P2P_DISABLE") == Some(1) { 0 } else { MACHINE.nvlinks };
        Self {
            ranks,
            local_ranks: ranks.min(MACHINE.count),
            nvlinks,
            capability: MACHINE.capability,
            has_multicast: nvlinks > 0 && MACHINE.has_multicast() && setting("NVLS_ENABLE") != Some(0),
            channel_limits: (setting("MIN_NCHANNELS").unwrap_or(1).min(64), setting("MAX_NCHANNELS").unwrap_or(64)),
            simple_bytes: setting("BUFFSIZE").unwrap_or(SIMPLE_BYTES).min(1 << 32),
        }
    }

    fn channels(&self) -> u64 {
        let found = match (self.ranks, self.nvlinks) {
            (1, _) => LONE_CHANNELS,
            (_, 0) => PCIE_CHANNELS,
            (_, links) => (2 * links).min(if self.capability >= 100 { 32 } else { 24 }),
        };
        found.min(self.channel_limits.1).max(self.channel_limits.0)
    }

    fn peer_channels(&self) -> u64 {
        let found = match self.nvlinks {
            _ if self.ranks > self.local_ranks => NETWORK_PEER_CHANNELS,
            0 => PCIE_PEER_CHANNELS,
            links => 2 * links,
        };
        found.min(self.channels()).next_power_of_two()
    }

    fn multicast_channels(&self) -> u64 {
        match self.capability {
            _ if !self.has_multicast || self.local_ranks <= 2 => 0,
            ..100 => 16,
            _ => 32,
        }
    }

    fn cost(&self, connection: Connection) -> Estimate {
        let (sender, receiver) = (GRANULE, (LOW_LATENCY_BYTES + self.simple_bytes + 1).next_multiple_of(GRANULE));
        let bytes = match connection {
            Connection::Channels => {
                let tables = TABLES_PER_CHANNEL * self.channels().next_power_of_two() + self.multicast_channels();
                GRANULE * (tables + OTHER_TABLES)
            }
            _ if self.ranks == 1 => 0,
            Connection::Ring => self.channels() * (sender + receiver),
            // A tree adds the reverse direction, which a ring of two already has. Between nodes NCCL nearly always uses
            // a tree.
            Connection::Tree if self.ranks == 2 => 0,
            Connection::Tree if self.ranks == self.local_ranks => {
                return Estimate::possible(self.channels() * (sender + receiver));
            }
            Connection::Tree => self.channels() * (sender + receiver),
            Connection::Multicast => self.multicast_channels() * self.local_ranks as u64 * 2 * MIB,
            Connection::Send(_) => self.peer_channels() * sender,
            Connection::Receive(_) => self.peer_channels() * receiver,
            Connection::Network => 2 * self.channels().next_power_of_two() * SHARED_NETWORK_BYTES,
        };
        // Versions and machines differ in their numbers of channels.
        Estimate::within(bytes, bytes / 4)
    }
}

pub struct Buffers {
    topology: Topology,
    rank: usize,
    connections: BTreeSet<Connection>,
    pub total: Estimate,
}

impl Buffers {
    pub fn new(ranks: usize, rank: usize) -> Self {
        Self { topology: Topology::of(ranks), rank, connections: BTreeSet::new(), total: Estimate::default() }
    }

    /// Gives what this adds to the total.
    pub fn connect(&mut self, wanted: impl IntoIterator<Item = Connection>) -> Estimate {
        let (mut added, node) = (Estimate::default(), |rank: usize| rank / self.topology.local_ranks.max(1));
        for connection in wanted {
            let connection = match connection {
                Connection::Send(peer) | Connection::Receive(peer) if peer == self.rank => continue,
                Connection::Send(peer) | Connection::Receive(peer) if node(peer) != node(self.rank) => {
                    Connection::Network
                }
                other => other,
            };
            if self.connections.insert(connection) {
                added = added.plus(self.topology.cost(connection));
            }
        }
        self.total = self.total.plus(added);
        added
    }
}

/// For an all-reduce, an all-gather or a reduce-scatter.
pub fn for_reduction(bytes: usize) -> impl Iterator<Item = Connection> {
    std::iter::once(Connection::Ring).chain((bytes >= MIN_MULTICAST_BYTES).then_some(Connection::Multicast))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_h100s(ranks: usize, wanted: impl IntoIterator<Item = Connection>) -> u64 {
        let topology = Topology {
            ranks,
            local_ranks: ranks.min(8),
            nvlinks: 18,
            capability: 90,
            has_multicast: true,
            channel_limits: (1, 64),
            simple_bytes: SIMPLE_BYTES,
        };
        let mut buffers = Buffers { topology, rank: 0, connections: BTreeSet::new(), total: Estimate::default() };
        buffers.connect([Connection::Channels]);
        buffers.connect(wanted);
        buffers.total.bytes / MIB
    }

    /// The first two are what a second group adds in vLLM's logs, which give hundredths of a GiB.
    #[test]
    fn groups_take_what_was_measured_on_h100s() {
        let all_reduce = [Connection::Ring, Connection::Tree, Connection::Ring];
        assert!(on_h100s(2, all_reduce).abs_diff(492) <= 10);
        assert!(on_h100s(4, all_reduce).abs_diff(532) <= 10);
        assert!(on_h100s(1, all_reduce).abs_diff(1176 - 522 - 450) <= 10);
    }

    #[test]
    fn only_peers_on_the_same_node_get_buffers_of_their_own() {
        let all_to_all = |ranks| {
            let connections = (0..ranks).flat_map(|peer| [Connection::Send(peer), Connection::Receive(peer)]);
            on_h100s(ranks, connections) - on_h100s(ranks, [])
        };
        assert_eq!(all_to_all(8), 7 * 32 * (10 + 2));
        assert_eq!(all_to_all(1024), all_to_all(16));
    }
}
