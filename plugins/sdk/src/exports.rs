//! The traits that a plug-in implements, and the macros that export them to the host.

use crate::{Connection, Direction, Event, Packet, Timer, fail};

/// A queue for a VIF. Export it with [`viflet!`](crate::viflet).
pub trait Viflet {
    /// Reads the settings. It also runs in a trial before the module is loaded.
    fn start() -> Self;

    /// A packet has come.
    fn enqueue(&mut self, packet: Packet, direction: Direction);

    /// The rate has room. After `None`, it is not called again until after an `enqueue` or a `timer`.
    fn dequeue(&mut self, direction: Direction) -> Option<Packet>;

    fn timer(&mut self, _timer: Timer) {}
}

/// A small server. Export it with [`service!`](crate::service).
pub trait Service {
    /// Reads the settings. It also runs in a trial before the module is loaded.
    fn start() -> Self;

    /// A packet, a datagram or part of a stream has come. Only TCP has a connection.
    fn receive(&mut self, packet: Packet, connection: Option<Connection>);

    /// Unless it is replaced, it ends our half when the peer has ended its own.
    fn event(&mut self, connection: Connection, event: Event) {
        if event == Event::Ended {
            connection.finish();
        }
    }

    fn timer(&mut self, _timer: Timer) {}
}

/// A service with a thread of its own. Export it with `service!(Type, work)`.
pub trait Work: Service {
    /// Gets what [`Packet::defer`] was called on. This is a second `Self`, in a memory of its own and with no
    /// connections or timers. It must not keep the packet.
    fn work(&mut self, packet: Packet);

    /// Gets, in the first `Self`, what `work` has deferred back. Unless it is replaced, it sends the packet.
    fn resume(&mut self, packet: Packet, _connection: Option<Connection>) {
        packet.send();
    }
}

/// Has panics reported, and then makes the plug-in.
pub fn start<T>(make: fn() -> T) -> T {
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.payload_as_str().unwrap_or("no message");
        let (file, line) = panic.location().map_or(("?", 0), |place| (place.file(), place.line()));
        fail(&format!("panicked at {file}:{line}: {message}"))
    }));
    make()
}

/// Exports a type that implements [`Viflet`].
#[macro_export]
macro_rules! viflet {
    ($type:ty) => {
        $crate::exports!($type, Viflet, {
            #[unsafe(export_name = "enqueue")]
            extern "C" fn weir_enqueue(packet: $crate::Packet, direction: $crate::Direction) {
                weir_with(|it| $crate::Viflet::enqueue(it, packet, direction))
            }

            #[unsafe(export_name = "dequeue")]
            extern "C" fn weir_dequeue(direction: $crate::Direction) -> Option<$crate::Packet> {
                weir_with(|it| $crate::Viflet::dequeue(it, direction))
            }
        });
    };
}

/// Exports a type that implements [`Service`]. `service!(Type, work)` also exports its [`Work`], for which the host
/// starts a thread.
#[macro_export]
macro_rules! service {
    ($type:ty) => {
        $crate::service!($type, {});
    };
    ($type:ty, work) => {
        $crate::service!($type, {
            #[unsafe(export_name = "work")]
            extern "C" fn weir_work(packet: $crate::Packet) {
                weir_with(|it| $crate::Work::work(it, packet))
            }

            #[unsafe(export_name = "resume")]
            extern "C" fn weir_resume(packet: $crate::Packet, connection: Option<$crate::Connection>) {
                weir_with(|it| $crate::Work::resume(it, packet, connection))
            }
        });
    };
    ($type:ty, { $($more:item)* }) => {
        $crate::exports!($type, Service, {
            #[unsafe(export_name = "receive")]
            extern "C" fn weir_receive(packet: $crate::Packet, connection: Option<$crate::Connection>) {
                weir_with(|it| $crate::Service::receive(it, packet, connection))
            }

            #[unsafe(export_name = "event")]
            extern "C" fn weir_event(connection: $crate::Connection, kind: u32) {
                if let Some(event) = $crate::Event::from_number(kind) {
                    weir_with(|it| $crate::Service::event(it, connection, event))
                }
            }

            $($more)*
        });
    };
}

/// What both kinds export. The interface promises what the types of the arguments need: a packet is not zero, and a
/// direction is 0 or 1.
#[doc(hidden)]
#[macro_export]
macro_rules! exports {
    ($type:ty, $kind:ident, { $($more:item)* }) => {
        const _: () = {
            // A module has one thread, so this is a plain static.
            ::std::thread_local! {
                static WEIR_PLUG_IN: ::std::cell::RefCell<Option<$type>> = const { ::std::cell::RefCell::new(None) };
            }

            #[inline(always)]
            fn weir_with<R>(call: impl FnOnce(&mut $type) -> R) -> R {
                WEIR_PLUG_IN.with_borrow_mut(|it| call(it.as_mut().expect("the host calls start first")))
            }

            #[unsafe(export_name = "weir_interface_1")]
            extern "C" fn weir_interface_1() {}

            #[unsafe(export_name = "start")]
            extern "C" fn weir_start() {
                WEIR_PLUG_IN.set(Some($crate::start(<$type as $crate::$kind>::start)));
            }

            #[unsafe(export_name = "timer")]
            extern "C" fn weir_timer(timer: $crate::Timer) {
                weir_with(|it| $crate::$kind::timer(it, timer))
            }

            $($more)*
        };
    };
}
