//! Making text harmless to a terminal. All that the program prints passes through here, since much is the cluster's.
//!
//! The escapes are JSON's, so a JSON document keeps its value.

use std::fmt::Write;

/// Keeps line breaks and tabs.
pub fn text(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

/// For a value that must not begin a line of its own.
pub fn line(text: &str) -> String {
    escape(text, &[])
}

fn escape(text: &str, kept: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_harmless(character) || kept.contains(&character) {
            escaped.push(character);
        } else if character == '\n' {
            escaped.push_str("\\n");
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(escaped, "\\u{unit:04x}").ok();
            }
        }
    }
    escaped
}

/// Not a control code, and none of the invisible characters that reorder, break or hide text.
fn is_harmless(character: char) -> bool {
    !character.is_control()
        && !matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
        && !matches!(character, '\u{feff}' | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}')
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "\x1b[2J\r\x7f\u{9b}\u{202e}\u{e0041}é\n";

    #[test]
    fn controls_are_spelled_out() {
        assert_eq!(line(HOSTILE), r"\u001b[2J\u000d\u007f\u009b\u202e\udb40\udc41é\n");
        assert_eq!(text("a\tb\n\x07"), "a\tb\n\\u0007");
    }

    #[test]
    fn json_keeps_its_value() {
        let value = serde_json::json!({HOSTILE: [format!("\\{HOSTILE}"), "\\\u{9b}"]});
        assert_eq!(serde_json::from_str::<serde_json::Value>(&text(&format!("{value:#}"))).unwrap(), value);
    }
}
