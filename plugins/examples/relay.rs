//! A UDP relay. A client's datagram goes to every `to=ADDR:PORT`, and theirs go back to the latest client.

use netweir_sdk::{Address, Connection, Counter, Packet, Service, fail, settings};

struct Relay {
    /// The targets but the last, which get copies.
    others: Vec<Address>,
    last: Address,
    client: Option<Address>,
    relayed: Counter,
}

impl Service for Relay {
    fn start() -> Self {
        let mut others = settings::all("to");
        let last = others.pop().unwrap_or_else(|| fail("to is missing; give a target, like to=192.0.2.2:9000"));
        Self { others, last, client: None, relayed: Counter::new("relayed") }
    }

    fn receive(&mut self, packet: Packet, _: Option<Connection>) {
        let source = packet.describe().source;
        if source == self.last || self.others.contains(&source) {
            let Some(client) = &self.client else { return };
            packet.send_to(client);
        } else {
            self.client = Some(source);
            for target in &self.others {
                packet.clone().send_to(target);
            }
            packet.send_to(&self.last);
        }
        self.relayed.add(1);
    }
}

netweir_sdk::service!(Relay);
