//! Text files as people's editors and shells save them.

use std::io::{self, Read};

/// Reads UTF-8, or UTF-16 with the byte order mark that Windows PowerShell's `>` writes.
///
/// Refuses more than `most_mib`, so that a wrong path cannot fill the memory.
pub fn read_text(source: impl Read, most_mib: u64) -> io::Result<String> {
    let most = most_mib << 20;
    let mut bytes = Vec::new();
    source.take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most {
        return Err(io::Error::other(format!("it is larger than {most_mib} MiB, which is the limit")));
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    // Files that were joined have a byte order mark each.
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    for (line, number) in text.lines().zip(1..) {
        let cause = if line.contains('\0') {
            "has a NUL byte, as binary files and UTF-16 without a byte order mark do".to_owned()
        } else if is_malformed && without_comment(line).contains(char::REPLACEMENT_CHARACTER) {
            format!("is not valid {}", encoding.name())
        } else {
            continue;
        };
        return Err(io::Error::other(format!("its line {number} {cause}: save it as UTF-8")));
    }
    Ok(text)
}

/// A `#` after a quote may be part of a value.
fn without_comment(line: &str) -> &str {
    let is_comment =
        |before: &str| !before.contains(['"', '\'']) && before.chars().last().is_none_or(char::is_whitespace);
    line.split_once('#').map(|(before, _)| before).filter(|before| is_comment(before)).unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String, String> {
        read_text(bytes, 1).map_err(|error| error.to_string())
    }

    #[test]
    fn utf_16_needs_its_byte_order_mark() {
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<_> = "\u{feff}a: é\r\n".encode_utf16().flat_map(unit).collect();
            assert_eq!(read(&bytes).unwrap(), "a: é\n");
            assert!(read(&bytes[2..]).unwrap_err().contains("UTF-16 without a byte order mark"));
        }
    }

    #[test]
    fn another_encoding_may_touch_a_comment_and_no_value() {
        assert!(read(b"# caf\xe9\na: b # caf\xe9\n").is_ok());
        for value in [&b"caf\xe9"[..], b"a#\xe9", b"'a #\xe9'"] {
            let said = read(&[b"a: b\npassword: ", value].concat()).unwrap_err();
            assert_eq!(said, "its line 2 is not valid UTF-8: save it as UTF-8");
        }
    }
}
