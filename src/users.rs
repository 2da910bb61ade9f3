//! Owners, as users name them.

/// A name wins over a number, as in `chown`.
pub fn id(text: &str) -> Result<u32, String> {
    let id = netweir_sys::users::id(text).or_else(|| text.parse().ok()).filter(|&id| id != u32::MAX);
    id.ok_or_else(|| format!("there is no user {text:?}; give a name that `getent passwd` lists, or a number"))
}

#[cfg(test)]
mod tests {
    use super::id;

    #[test]
    fn a_user_is_a_name_or_a_number() {
        assert_eq!((id("root"), id("4242")), (Ok(0), Ok(4242)));
        for text in ["", "-1", "4294967295", "no such user", "a\0b"] {
            assert!(id(text).is_err(), "{text}");
        }
    }
}
