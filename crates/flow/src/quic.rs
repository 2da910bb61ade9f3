//! Telling the start of a QUIC connection from other datagrams.

/// A client pads the datagram of its Initial packet to this, and a server drops a smaller one.
const SMALLEST: usize = 1200;
const LONG_HEADER: u8 = 0x80;
const LONGEST_ID: u8 = 20;
const VERSION_2: u32 = 0x6b33_43cf;

/// Whether a datagram begins with a client's Initial packet, of version 1 or 2.
pub fn is_initial(payload: &[u8]) -> bool {
    let [first, a, b, c, d, id_size, ..] = *payload else { return false };
    // The bit after the first is not looked at, since a client may grease it.
    let is_initial = matches!((u32::from_be_bytes([a, b, c, d]), first >> 4 & 3), (1, 0) | (VERSION_2, 1));
    first & LONG_HEADER != 0 && is_initial && id_size <= LONGEST_ID && payload.len() >= SMALLEST
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(first: u8, version: u32, size: usize) -> Vec<u8> {
        let mut packet = [&[first][..], &version.to_be_bytes(), &[8]].concat();
        packet.resize(size, 0);
        packet
    }

    #[test]
    fn each_version_has_its_own_type_for_an_initial() {
        for (first, version) in [(0xc3, 1), (0x80, 1), (0xd3, VERSION_2)] {
            assert!(is_initial(&packet(first, version, 1200)));
            assert!((0..1200).all(|size| !is_initial(&packet(first, version, size))));
        }
        for (first, version) in [(0xe0, 1), (0x40, 1), (0xc0, VERSION_2), (0xc0, 0)] {
            assert!(!is_initial(&packet(first, version, 1200)));
        }
    }
}
