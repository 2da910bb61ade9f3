//! The real `weir`, in the closed lab, against the kernel's own TCP/IP.
//!
//! `scene` is the vocabulary; each other module is a topic. See docs/testing.md.

mod attaching;
mod paths;
mod placing;
mod scene;
mod server;

mod accounts;
mod attach;
mod blocks;
mod capture;
mod configuration;
mod confinement;
mod containers;
mod control;
mod datagrams;
mod divert;
mod drop_in;
mod filters;
mod firewall;
mod guarded;
mod handover;
mod hints;
mod host_changes;
mod impairments;
mod kernels;
mod learning;
mod localhost;
mod loopback;
mod machines;
mod monitoring;
mod names;
mod neighbours;
mod plugin_limits;
mod plugin_tools;
mod protection;
mod proxy;
mod publish;
mod rates;
mod recovery;
mod refusals;
mod services;
mod shared;
mod shares;
mod soak;
mod streams;
mod viflets;
mod vifs;
mod way_out;
mod worker;
mod wrapping;
