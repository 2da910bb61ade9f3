//! DNS messages: the names that a guest asks for, the addresses behind them, and our own answers.

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use std::net::{IpAddr, Ipv4Addr};

pub const DNS_PORT: u16 = 53;
/// How long a guest may keep an address that we made up, in seconds.
const LIFETIME: u32 = 60;

/// Lower-case printable ASCII, with dots only between labels.
fn spell(name: &Name) -> String {
    let character = |&byte: &u8| match byte {
        b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte.to_ascii_lowercase()),
        _ => '?',
    };
    name.iter().map(|label| label.iter().map(character).collect::<String>()).collect::<Vec<_>>().join(".")
}

/// The name that was asked for, and the addresses in the answer.
pub fn answered(message: &[u8]) -> Option<(String, Vec<IpAddr>)> {
    let message = Message::from_vec(message).ok().filter(|message| message.message_type() == MessageType::Response)?;
    let addresses = message.answers().iter().filter_map(|record| record.data().ip_addr());
    Some((spell(message.queries().first()?.name()), addresses.map(|ip| ip.to_canonical()).collect()))
}

/// A query that carries one name and no other.
pub struct Question {
    pub name: String,
    message: Message,
}

impl Question {
    pub fn parse(bytes: &[u8]) -> Option<Question> {
        // One question, no records, and at most the pseudo-record of EDNS.
        let [_, _, _, _, 0, 1, 0, 0, 0, 0, 0, 0 | 1, ..] = bytes else { return None };
        let mut decoder = BinDecoder::new(bytes);
        let message = Message::read(&mut decoder).ok()?;
        let plain = (message.message_type(), message.op_code()) == (MessageType::Query, OpCode::Query)
            && usize::from(bytes[11]) == message.extensions().iter().count()
            && decoder.is_empty();
        Some(Question { name: spell(message.queries().first()?.name()), message }).filter(|_| plain)
    }

    /// Whether it asks for the name of an address.
    pub fn is_reverse(&self) -> bool {
        self.name.ends_with(".in-addr.arpa") || self.name.ends_with(".ip6.arpa")
    }

    pub fn wants_ipv4(&self) -> bool {
        self.message.queries().iter().all(|query| query.query_type() == RecordType::A)
    }

    /// The answer that there is no such name.
    pub fn denial(&self) -> Vec<u8> {
        self.reply(ResponseCode::NXDomain, None)
    }

    /// The answer that the name has this address, or nothing of the kind asked for.
    pub fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        self.reply(ResponseCode::NoError, address)
    }

    fn reply(&self, code: ResponseCode, address: Option<Ipv4Addr>) -> Vec<u8> {
        let mut reply = Message::error_msg(self.message.id(), OpCode::Query, code);
        reply.set_recursion_desired(self.message.recursion_desired()).set_recursion_available(true);
        for query in self.message.queries() {
            reply.add_query(query.clone());
            reply
                .add_answers(address.map(|ip| Record::from_rdata(query.name().clone(), LIFETIME, RData::A(ip.into()))));
        }
        reply.to_vec().unwrap_or_default()
    }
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

    fn query(name: &[u8]) -> Vec<u8> {
        [b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0", name, b"\0\0\x01\0\x01"].concat()
    }

    #[test]
    fn our_answers_repeat_the_question_as_it_was_spelt() {
        let asked = query(b"\x03fAr\x04test");
        let question = Question::parse(&asked).unwrap();
        assert_eq!(question.denial(), [b"\x12\x34\x81\x83", &asked[4..]].concat());
        let ip = Ipv4Addr::new(198, 18, 0, 9);
        assert_eq!(answered(&question.answer(Some(ip))), Some(("far.test".into(), vec![ip.into()])));
    }

    #[test]
    fn a_dot_inside_a_label_does_not_put_a_name_below_another() {
        assert_eq!(Question::parse(&query(b"\x05x.far\x04test")).unwrap().name, "x?far.test");
    }

    #[test]
    fn a_query_with_room_for_a_second_name_is_no_question() {
        let asked = query(b"\x03far\x04test");
        let with = |at: usize, value: u8, more: &[u8]| {
            let mut bytes = [&asked, more].concat();
            bytes[at] = value;
            Question::parse(&bytes).is_some()
        };
        assert!(with(11, 1, b"\0\0\x29\x04\xd0\0\0\0\0\0\0"), "EDNS");
        assert!(!with(5, 2, b"\x01x\0\0\x01\0\x01"), "two questions");
        assert!(!with(11, 1, b"\x01x\0\0\x01\0\x01\0\0\0\0\0\x04abcd"), "a record");
        assert!(!with(5, 1, b"\x01x\0"), "a tail");
        assert!(!with(2, 0x29, b""), "an update");
    }

    #[test]
    fn a_name_cannot_carry_terminal_controls() {
        let (name, _) = answered(&answer(b"\x04\x1b[2J")).unwrap();
        assert!(name.bytes().all(|byte| byte.is_ascii_graphic()), "{name:?}");
    }
}
