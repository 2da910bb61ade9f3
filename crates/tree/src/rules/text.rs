//! Rules as users write them.

use super::Rule;

impl TryFrom<String> for Rule {
    type Error = String;
    fn try_from(text: String) -> Result<Rule, String> {
        Err(text)
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> String {
        format!("{rule:?}")
    }
}
