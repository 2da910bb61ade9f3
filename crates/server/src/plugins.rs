//! Viflets and services, as the policy mapping has them.

use crate::guards::Store;
use netweir_control::plugins::{Binding, Service};
use netweir_plugin::{Kind, Terms};
use netweir_tree::{Span, VifId};
use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

/// Viflets and services together.
pub const MOST_PLUGINS: usize = 256;

/// Its parts are in the pool, where plug-ins of one module share the first two.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct Plugin {
    /// Kept so that an upgraded server can compile it again.
    pub module: Span,
    pub image: Span,
    /// A [`Setup`], as JSON.
    pub setup: Span,
    /// Zero if there is none. When it changes, the plug-in starts afresh.
    pub edition: u32,
}

impl Plugin {
    pub fn exists(&self) -> bool {
        self.edition != 0
    }

    pub fn spans(&self) -> [Span; 3] {
        [self.module, self.image, self.setup]
    }

    pub fn setup(&self, store: Store) -> Setup {
        serde_json::from_slice(store.bytes(self.setup)).unwrap_or_default()
    }
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub name: String,
    pub settings: Vec<(String, String)>,
    /// The server's owner has loaded it.
    pub of_owner: bool,
    /// A filter has only its text here.
    pub service: Option<Service>,
}

impl Setup {
    pub fn new(plugin: &netweir_control::Plugin, service: Option<&Service>, of_owner: bool) -> Setup {
        let mut service = service.cloned();
        if let Some(Service { binding: Binding::Packets(filter), .. }) = &mut service {
            filter.program = Vec::new();
            filter.text.truncate(filter.text.floor_char_boundary(1024));
        }
        Setup { name: plugin.shown_name(), settings: plugin.settings.clone(), of_owner, service }
    }

    pub fn kind(&self) -> Kind {
        match self.service.as_ref().map(|service| &service.binding) {
            None => Kind::Viflet,
            Some(Binding::Packets(_)) => Kind::Packets,
            Some(Binding::Udp(_)) => Kind::Udp,
            Some(Binding::Tcp(_)) => Kind::Tcp,
        }
    }

    pub fn terms(&self) -> Result<Terms, String> {
        Terms::new(self.kind(), &self.settings, self.of_owner)
    }

    /// What messages call it.
    pub fn title(&self) -> String {
        self.service.as_ref().map_or_else(|| format!("viflet {}", self.name), |it| format!("service {}", it.name))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct ServiceTerms {
    /// Zero in a free row. It stays when the module is replaced.
    pub serial: u32,
    pub vif: VifId,
    pub plugin: Plugin,
    /// The image that picks its packets.
    pub filter: Span,
    /// One for a packet service.
    pub takes_packets: u8,
    /// Zero for normal scheduling.
    pub realtime: u8,
    /// Plus one; zero for any.
    pub cpu: u16,
}

impl ServiceTerms {
    pub fn spans(&self) -> impl Iterator<Item = Span> + use<> {
        self.plugin.spans().into_iter().chain([self.filter])
    }
}
