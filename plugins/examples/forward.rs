//! A TCP forwarder: each client gets a connection to `to=ADDR:PORT`. The host does the flow control.

use netweir_sdk::{Address, Connection, Counter, Event, Packet, Service, fail, settings};

struct Forward {
    to: Address,
    /// The other side of each connection, while both exist.
    partners: Vec<Option<Connection>>,
    connections: Counter,
}

impl Forward {
    /// Numbers are used again, so neither side may remember the other after one has gone.
    fn part(&mut self, connection: Connection) -> Option<Connection> {
        let partner = self.partners[connection.index()].take()?;
        self.partners[partner.index()] = None;
        Some(partner)
    }
}

impl Service for Forward {
    fn start() -> Self {
        Self {
            to: settings::required("to"),
            partners: vec![None; Connection::MOST],
            connections: Counter::new("connections"),
        }
    }

    fn receive(&mut self, packet: Packet, connection: Option<Connection>) {
        let Some(connection) = connection else { fail("this service forwards only TCP; add it with --tcp") };
        if let Some(partner) = self.partners[connection.index()] {
            partner.send(packet);
        }
    }

    fn event(&mut self, connection: Connection, event: Event) {
        match event {
            Event::Accepted => {
                let Some(server) = Connection::connect(&self.to) else { return connection.abort() };
                self.partners[connection.index()] = Some(server);
                self.partners[server.index()] = Some(connection);
                self.connections.add(1);
            }
            Event::Ended => self.partners[connection.index()].unwrap_or(connection).finish(),
            // The partner has been finished by now, and closes when its data has gone.
            Event::Closed => _ = self.part(connection),
            Event::Failed => {
                if let Some(partner) = self.part(connection) {
                    partner.abort();
                }
            }
            Event::Connected | Event::Drained => {}
        }
    }
}

netweir_sdk::service!(Forward);
