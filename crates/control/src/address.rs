//! How a user names a VIF: `/a/b` on the shared server, `NAME:/a/b` on a guest's private one.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The name or pid of the guest whose private server has it.
    pub guest: Option<String>,
    /// As the protocol spells it.
    pub path: String,
}

impl Address {
    /// Slashes, `.` and `..` are read as in a file's path. A relative one starts at `here`, the caller's VIF.
    pub fn parse(text: &str, here: Option<&str>) -> Result<Address, String> {
        if text.is_empty() {
            return Err("the VIF's path is empty; write it like /bulk/apt".into());
        }
        if let Some(address) = absolute(text) {
            return Ok(address);
        }
        if text.split('/').next().is_some_and(|first| first.contains(':')) {
            return Err(format!("{text} is not a VIF; write /a/b, or NAME:/a/b for the private server of a guest"));
        }
        here.and_then(absolute).map(|here| Address { path: tidy(&format!("{}/{text}", here.path)), ..here }).ok_or_else(
            || format!("{text} is not a whole path; write /{text} for the shared server, or NAME:/ for a guest's own"),
        )
    }
}

fn absolute(text: &str) -> Option<Address> {
    if text.starts_with('/') {
        return Some(Address { guest: None, path: tidy(text) });
    }
    let (guest, path) = text.split_once(':')?;
    let is_whole = !guest.is_empty() && !guest.contains('/') && (path.is_empty() || path.starts_with('/'));
    is_whole.then(|| Address { guest: Some(guest.into()), path: tidy(path) })
}

pub(crate) fn tidy(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_one_path() {
        for (text, here, guest, path) in [
            ("/", None, None, "/"),
            ("//a//b/", Some("sh:/"), None, "/a/b"),
            ("/a:b", None, None, "/a:b"),
            ("sh:", None, Some("sh"), "/"),
            ("42://child", None, Some("42"), "/child"),
            ("child", Some("sh:/"), Some("sh"), "/child"),
            (".", Some("/a/b"), None, "/a/b"),
            ("../c/./d", Some("/a/b"), None, "/a/c/d"),
            ("/..", None, None, "/"),
        ] {
            assert_eq!(Address::parse(text, here), Ok(Address { guest: guest.map(String::from), path: path.into() }));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, here, cause) in [
            ("", Some("/a"), "empty"),
            ("bulk", None, "write /bulk"),
            ("bulk", Some(""), "write /bulk"),
            ("sh:a", Some("/a"), "NAME:/a/b"),
            (":/a", None, "NAME:/a/b"),
        ] {
            assert!(Address::parse(text, here).unwrap_err().contains(cause), "{text}");
        }
    }
}
