//! Finding a place for our interface in a namespace that is not ours.

use crate::guests::command::describe;
use crate::guests::{link, mirror};
use crate::netlink::Netlink;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope, RouteType};
use netweir_sys::Result;
use std::time::Duration;

/// The link of a server that has just ended takes a moment to go.
const LOOKS: u32 = 100;
const PAUSE: Duration = Duration::from_millis(20);

pub struct Place {
    pub index: u32,
    /// The addresses and routes of a TAP device that was there.
    inherited: Vec<Message>,
}

impl Place {
    pub fn restore(&self, guest: Netlink) {
        for message in &self.inherited {
            let _ = guest.replace(message.clone());
        }
    }
}

fn links(guest: Netlink) -> Result<Vec<LinkMessage>> {
    let all = guest.dump(Message::GetLink(LinkMessage::default()))?;
    Ok(all
        .into_iter()
        .filter_map(|message| if let Message::NewLink(link) = message { Some(link) } else { None })
        .collect())
}

fn name_of(link: &LinkMessage) -> &str {
    link.attributes
        .iter()
        .find_map(|part| if let LinkAttribute::IfName(name) = part { Some(&**name) } else { None })
        .unwrap_or("")
}

/// A TAP device that nobody has open.
fn is_an_idle_tap(link: &LinkMessage) -> bool {
    let is_tun = |part: &LinkAttribute| matches!(part, LinkAttribute::LinkInfo(all) if all.contains(&LinkInfo::Kind(InfoKind::Tun)));
    link.attributes.iter().any(is_tun) && !link.header.flags.contains(LinkFlags::LowerUp)
}

fn leaves_by(route: &RouteMessage, index: u32) -> bool {
    route.attributes.contains(&RouteAttribute::Oif(index))
}

/// A TAP device that the caller has made for us gives way, since our link is a veth.
pub fn make_room(guest: Netlink, name: &str, wanted_index: u32) -> std::result::Result<Place, String> {
    let unreadable =
        |errno| format!("cannot read the namespace's interfaces: {}; run weir as its owner", describe(errno));
    let mut all = links(guest).map_err(unreadable)?;
    for _ in 0..LOOKS {
        if all.iter().any(link::is_ours) {
            std::thread::sleep(PAUSE);
            all = links(guest).map_err(unreadable)?;
        }
    }
    if let Some(ours) = all.iter().find(|link| link::is_ours(link)) {
        return Err(format!(
            "the namespace has its network from weir already, on {}; end that first: `weir ls` shows it",
            name_of(ours)
        ));
    }
    let (same_name, routes) =
        (all.iter().find(|link| name_of(link) == name), mirror::routes(guest).map_err(unreadable)?);
    let is_a_way_out = |link: &&LinkMessage| {
        let is_default = |route: &RouteMessage| {
            route.header.destination_prefix_length == 0 && route.header.kind == RouteType::Unicast
        };
        name_of(link) != name && routes.iter().any(|route| is_default(route) && leaves_by(route, link.header.index))
    };
    if let Some(other) = all.iter().find(is_a_way_out).or(same_name.filter(|link| !is_an_idle_tap(link))) {
        return Err(format!(
            "the namespace has a network already, on {}; remove that interface, or use a namespace without one",
            name_of(other)
        ));
    }
    let Some(index) = same_name.map(|tap| tap.header.index) else {
        let is_free = |index: &u32| all.iter().all(|link| link.header.index != *index);
        return Ok(Place { index: (wanted_index..).find(is_free).unwrap_or(wanted_index), inherited: Vec::new() });
    };
    let mut inherited = guest.dump(Message::GetAddress(AddressMessage::default())).map_err(unreadable)?;
    inherited.retain(
        |it| matches!(it, Message::NewAddress(it) if it.header.index == index && u8::from(it.header.scope) == 0),
    );
    let mut routes: Vec<_> =
        routes.into_iter().filter(|it| leaves_by(it, index) && it.header.protocol != RouteProtocol::Kernel).collect();
    // Those that lead to a gateway come first.
    routes.sort_by_key(|route| route.header.scope != RouteScope::Link);
    routes.iter_mut().for_each(|route| route.header.flags &= RouteFlags::Onlink);
    inherited.extend(routes.into_iter().map(Message::NewRoute));
    let removed = guest.ask(Message::DelLink(link::with_flags(index, LinkFlags::empty())));
    removed.map_err(|errno| format!("cannot replace the TAP device {name}: {}; remove it", describe(errno)))?;
    Ok(Place { index, inherited })
}
