//! Wording that messages share.

use std::fmt::Display;

/// `a, b, c`.
pub fn join(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// `a, b, c, d and 7 more`: a message stays short however large the cluster is.
pub fn some(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let shown = join(items.by_ref().take(4));
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// `1 node`, `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A user's text, fit to appear in a message: quoted, escaped and short.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// `node-a, node-b: one cause. node-c: another.`
pub fn by_cause<'a, C: Display + PartialEq>(causes: impl IntoIterator<Item = (&'a str, C)>) -> String {
    let mut groups: Vec<(C, Vec<&str>)> = Vec::new();
    for (node, cause) in causes {
        match groups.iter_mut().find(|(known, _)| *known == cause) {
            Some((_, nodes)) => nodes.push(node),
            None => groups.push((cause, vec![node])),
        }
    }
    let mut sentences: Vec<_> =
        groups.iter().take(6).map(|(cause, nodes)| format!("{}: {cause}.", some(nodes))).collect();
    if groups.len() > sentences.len() {
        sentences.push("moorlb explain lists the other nodes.".to_owned());
    }
    sentences.join(" ")
}
