//! A UDP or TCP service whose work is too long for the server's loop. It answers each message with a line that holds
//! its hash, stirred `rounds=N` times in the service's own thread, or with `busy`. The hash is not a secure one.

use netweir_sdk::{Connection, Packet, Service, Work, settings};

struct Digest {
    rounds: usize,
}

impl Service for Digest {
    fn start() -> Self {
        Self { rounds: settings::number("rounds", 0..=4_000_000_000).unwrap_or(1_000_000) }
    }

    fn receive(&mut self, packet: Packet, _: Option<Connection>) {
        if let Err(mut packet) = packet.defer() {
            packet.set(b"busy\n");
            packet.send();
        }
    }
}

impl Work for Digest {
    fn work(&mut self, mut packet: Packet) {
        let hash = (0..self.rounds).fold(fnv_1a(&packet.to_vec()), |hash, _| split_mix(hash));
        packet.set(format!("{hash:016x}\n").as_bytes());
        packet.send();
    }
}

fn fnv_1a(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

/// What SplitMix64 gives first for this seed.
fn split_mix(seed: u64) -> u64 {
    let mut bits = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

netweir_sdk::service!(Digest, work);
