//! The manifests in the README and in docs/.

use std::fs;

use moorlb_lab::Lab;

use crate::support::in_repository;

/// The page's fenced YAML blocks and here-documents that are whole objects.
pub(crate) fn manifests_of(page: &str) -> Vec<String> {
    let text = fs::read_to_string(in_repository(page)).unwrap();
    let (mut blocks, mut open) = (Vec::new(), None::<String>);
    for line in text.lines() {
        match &mut open {
            Some(_) if ["```", "EOF"].contains(&line.trim()) => blocks.extend(open.take()),
            Some(block) => *block += &format!("{line}\n"),
            None if line.trim() == "```yaml" || (line.contains("<<") && line.contains("EOF")) => {
                open = Some(String::new())
            }
            None => {}
        }
    }
    blocks.retain(|block| block.contains("apiVersion:"));
    blocks
}

pub(crate) fn every_manifest_is_accepted(lab: &Lab) {
    lab.api().apply("{apiVersion: v1, kind: Namespace, metadata: {name: metallb-system}}");
    let pages =
        fs::read_dir(in_repository("docs")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let pages = pages.filter(|name| name.ends_with(".md")).map(|name| format!("docs/{name}"));
    let mut accepted = 0;
    for page in pages.chain(["README.md".to_owned()]) {
        // Prometheus Operator's kinds are not in the lab.
        for manifest in manifests_of(&page).iter().filter(|manifest| !manifest.contains("monitoring.coreos.com")) {
            let file = lab.write("manifest.yaml", manifest);
            let output = lab.kubectl(&["apply", "--server-side", "--dry-run=server", "-f", file.to_str().unwrap()]);
            assert!(output.success(), "{page}:\n{manifest}\n{}", output.stderr);
            accepted += 1;
        }
    }
    assert!(accepted >= 6, "only {accepted} manifests were found");
}
