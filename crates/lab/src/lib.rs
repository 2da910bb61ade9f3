//! The closed lab.
