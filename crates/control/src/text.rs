//! Reading a user's text file, however an editor saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Bytes that are no text become U+FFFD, so that a parser can say where they are.
pub fn read(path: &Path, megabytes: u64) -> io::Result<String> {
    let (mut bytes, limit) = (Vec::new(), megabytes << 20);
    if File::open(path)?.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {megabytes} MiB")));
    }
    Ok(decode(&bytes))
}

pub fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_line_ends_are_undone() {
        for bytes in [&b"\xef\xbb\xbf1\r\n2"[..], b"1\r2", b"\xff\xfe1\0\n\x002\0", b"\xfe\xff\x001\0\n\x002"] {
            assert_eq!(decode(bytes), "1\n2");
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert_eq!(read(Path::new("/dev/zero"), 1).unwrap_err().to_string(), "it is larger than 1 MiB");
    }
}
