//! The shape of the source: in no product crate do sibling modules depend on each other in a cycle.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, ItemUse, Meta, UseTree, Visibility};

/// A path from a crate's root.
type Name = Vec<String>;
/// For each module, the siblings that it or its children use.
type Graph = BTreeMap<Name, BTreeSet<Name>>;

#[derive(Default)]
struct Module {
    /// The paths that it mentions, as written. Those inside macro calls are not seen.
    paths: Vec<Name>,
    /// What each name that it imports stands for, as written.
    imports: BTreeMap<String, Name>,
    children: Vec<String>,
}

impl Module {
    fn import(&mut self, mut path: Name, tree: &UseTree) {
        let (ident, name) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.import(path, &tree.tree);
            }
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.import(path.clone(), tree)),
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(tree) => (&tree.ident, &tree.ident),
            UseTree::Rename(tree) => (&tree.ident, &tree.rename),
        };
        path.push(ident.to_string());
        self.imports.insert(name.to_string(), path.clone());
        self.paths.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(ItemMod { attrs, .. }) | Item::Use(ItemUse { attrs, .. }) if is_for_tests(attrs) => {}
            Item::Mod(ItemMod { ident, content: None, .. }) => self.children.push(ident.to_string()),
            Item::Use(item) => self.import(Vec::new(), &item.tree),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// `pub(in crate::a)` uses nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_cfg_test = |meta: &Meta| matches!(meta, Meta::List(list) if list.path.is_ident("cfg") && list.tokens.to_string() == "test");
    attributes.iter().any(|attribute| is_cfg_test(&attribute.meta))
}

struct Crate(BTreeMap<Name, Module>);

impl Crate {
    /// `source` has the text of a module.
    fn read(source: impl Fn(&[String]) -> String) -> Self {
        let mut modules = BTreeMap::new();
        let mut unread = vec![Name::new()];
        while let Some(name) = unread.pop() {
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(&source(&name)).unwrap());
            unread.extend(module.children.iter().map(|child| [&name[..], std::slice::from_ref(child)].concat()));
            modules.insert(name, module);
        }
        Self(modules)
    }

    /// The module that defines what `path` names in `from`, through any re-exports. For another crate's item, that is
    /// the module that imports it.
    fn resolve(&self, from: &Name, path: &[String]) -> Name {
        let mut at = from.clone();
        for (index, segment) in path.iter().enumerate() {
            let module = &self.0[&at];
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ if module.children.contains(segment) => at.push(segment.clone()),
                _ => {
                    let Some(import) = module.imports.get(segment).filter(|import| import[0] != *segment) else {
                        break;
                    };
                    return self.resolve(&at, &[import, &path[index + 1..]].concat());
                }
            }
        }
        at
    }

    fn graph(&self) -> Graph {
        let mut graph = Graph::new();
        for (user, module) in &self.0 {
            for used in module.paths.iter().map(|path| self.resolve(user, path)) {
                if let Some(fork) = user.iter().zip(&used).position(|(a, b)| a != b) {
                    graph.entry(user[..=fork].to_vec()).or_default().insert(used[..=fork].to_vec());
                }
            }
        }
        graph
    }

    /// Each dependency that is part of a cycle.
    fn cycles(&self) -> Vec<String> {
        let graph = self.graph();
        let edges = graph.iter().flat_map(|(user, all)| all.iter().map(move |used| (user, used)));
        let cyclic = edges.filter(|(user, used)| reaches(&graph, used, user));
        cyclic.map(|(user, used)| format!("{} -> {}", user.join("::"), used.join("::"))).collect()
    }
}

fn reaches(graph: &Graph, from: &Name, to: &Name) -> bool {
    let mut seen = BTreeSet::new();
    let mut next = vec![from];
    while let Some(module) = next.pop() {
        if seen.insert(module) {
            next.extend(graph.get(module).into_iter().flatten());
        }
    }
    seen.contains(to)
}

fn source_in(directory: &Path, module: &[String]) -> String {
    let path = module.join("/");
    let files = if module.is_empty() {
        ["lib.rs".into(), "main.rs".into()]
    } else {
        [format!("{path}.rs"), format!("{path}/mod.rs")]
    };
    let text = files.iter().find_map(|file| fs::read_to_string(directory.join(file)).ok());
    text.unwrap_or_else(|| panic!("{} has none of {files:?}", directory.display()))
}

#[test]
fn no_sibling_modules_import_each_other() {
    let mut found = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).unwrap().map(Result::unwrap) {
        let sources = entry.path().join("src");
        if sources.is_dir() && entry.file_name() != "lab" {
            let cycles = Crate::read(|module| source_in(&sources, module)).cycles();
            found.extend(cycles.iter().map(|edge| format!("{}: {edge}", entry.file_name().display())));
        }
    }
    found.sort();
    assert!(found.is_empty(), "these imports form cycles:\n{}", found.join("\n"));
}

#[test]
fn a_long_cycle_is_found_through_children_and_re_exports() {
    let source = |module: &[String]| match module.join("::").as_str() {
        "" => "mod a; mod b; mod c; mod d; pub use c::Thing;",
        "a" => "mod inner;",
        "a::inner" => "fn f() { crate::b::g() }",
        "b" => "use super::{Thing, d};",
        "c" => "use crate::a::{self};",
        _ => "#[cfg(test)] mod tests { use crate::b; }",
    };
    assert_eq!(Crate::read(|module| source(module).to_owned()).cycles(), ["a -> b", "b -> c", "c -> a"]);
}
