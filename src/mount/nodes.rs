//! What the kernel's inode numbers stand for, and what each name in a directory is.

use super::files;
use super::links::Attached;
use crate::subtree::join;
use std::collections::HashMap;

pub const LINKS: &str = "proc";
/// Ends the name of a VIF that is called like a file. No VIF's own name has it.
const ESCAPE: char = '~';
pub const TOP: u64 = 1;

/// Each has its VIF's path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Vif(String),
    File(String, &'static str),
    Links(String),
    Link(String, Attached),
}

impl Node {
    pub fn path(&self) -> &str {
        let (Node::Vif(path) | Node::File(path, _) | Node::Links(path) | Node::Link(path, _)) = self;
        path
    }

    /// What a name in this directory would be, whether or not that exists.
    pub fn child(&self, name: &str, top: &str) -> Option<Node> {
        let path = self.path().to_owned();
        match (self, files::names().find(|&file| file == name)) {
            (Node::Links(_), _) => {
                Attached::parse(name).filter(|it| it.to_string() == name).map(|attached| Node::Link(path, attached))
            }
            (Node::Vif(_), Some(file)) => Some(Node::File(path, file)),
            (Node::Vif(_), None) if name == LINKS && path == top => Some(Node::Links(path)),
            (Node::Vif(_), None) => {
                let own = name.trim_end_matches(ESCAPE);
                (netweir_control::is_name(own) && entry_of(own, path == top) == name)
                    .then(|| Node::Vif(join(&path, own)))
            }
            _ => None,
        }
    }
}

/// The directory's name for a VIF's.
pub fn entry_of(name: &str, at_the_top: bool) -> String {
    let is_taken = files::names().any(|file| file == name) || (at_the_top && name == LINKS);
    if is_taken { format!("{name}{ESCAPE}") } else { name.into() }
}

/// A number lasts until the kernel has forgotten each time that it was given.
pub struct Numbers {
    numbers: HashMap<Node, u64>,
    nodes: HashMap<u64, (Node, u64)>,
    last: u64,
}

impl Numbers {
    pub fn new(top: Node) -> Numbers {
        let mut numbers = Numbers { numbers: HashMap::new(), nodes: HashMap::new(), last: TOP - 1 };
        numbers.give(&top);
        numbers
    }

    pub fn node(&self, number: u64) -> Option<Node> {
        self.nodes.get(&number).map(|(node, _)| node.clone())
    }

    pub fn give(&mut self, node: &Node) -> u64 {
        let number = *self.numbers.entry(node.clone()).or_insert(self.last + 1);
        self.last = self.last.max(number);
        self.nodes.entry(number).or_insert_with(|| (node.clone(), 0)).1 += 1;
        number
    }

    /// The kernel takes a removed inode for dead, so a successor of the same name needs another.
    pub fn retire(&mut self, node: &Node) {
        self.numbers.remove(node);
    }

    pub fn forget(&mut self, number: u64, times: u64) {
        let Some((node, given)) = self.nodes.get_mut(&number).filter(|_| number != TOP) else { return };
        *given = given.saturating_sub(times);
        if *given == 0 {
            if self.numbers.get(node) == Some(&number) {
                self.numbers.remove(node);
            }
            self.nodes.remove(&number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vif_that_is_called_like_a_file_has_one_name() {
        let child = |path: &str, name| Node::Vif(path.into()).child(name, "/");
        assert_eq!(child("/", "rate"), Some(Node::File("/".into(), "rate")));
        assert_eq!(child("/", "rate~"), Some(Node::Vif("/rate".into())));
        assert_eq!(
            (child("/", "proc"), child("/a", "proc")),
            (Some(Node::Links("/".into())), Some(Node::Vif("/a/proc".into())))
        );
        assert_eq!([child("/", "bulk~"), child("/", "rate~~"), child("/a", "proc~")], [None, None, None]);
    }

    #[test]
    fn a_number_is_never_given_to_another_node() {
        let (mut numbers, node) = (Numbers::new(Node::Vif("/".into())), Node::Vif("/a".into()));
        let first = numbers.give(&node);
        assert_eq!(numbers.give(&node), first);
        numbers.retire(&node);
        let second = numbers.give(&node);
        numbers.forget(first, 2);
        assert_eq!((numbers.node(first), numbers.give(&node)), (None, second));
    }
}
