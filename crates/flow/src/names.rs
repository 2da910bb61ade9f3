//! The names behind addresses, from DNS answers that pass by.

use hickory_proto::op::Message;
use std::net::IpAddr;

/// The name that was asked for, in printable ASCII, and the addresses in the answer.
pub fn answered(message: &[u8]) -> Option<(String, Vec<IpAddr>)> {
    let message = Message::from_vec(message).ok()?;
    let name = message.queries().first()?.name().to_lowercase().to_ascii();
    let addresses = message.answers().iter().filter_map(|record| record.data().ip_addr()).collect();
    Some((name.trim_end_matches('.').to_owned(), addresses))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(name: &[u8]) -> Vec<u8> {
        let header = b"\0\x01\x81\x80\0\x01\0\x01\0\0\0\0";
        [header, name, b"\0\0\x01\0\x01\xc0\x0c\0\x01\0\x01\0\0\0\x05\0\x04\xc0\0\x02\x02"].concat()
    }

    #[test]
    fn an_answer_names_its_addresses() {
        assert_eq!(answered(&answer(b"\x03Far\x04test")), Some(("far.test".into(), vec![[192, 0, 2, 2].into()])));
    }

    #[test]
    fn a_name_cannot_carry_terminal_controls() {
        let (name, _) = answered(&answer(b"\x04\x1b[2J")).unwrap();
        assert!(name.bytes().all(|byte| byte.is_ascii_graphic()), "{name:?}");
    }
}
