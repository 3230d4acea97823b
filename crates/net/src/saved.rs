//! Text files as people's editors and shells save them.

use std::io::{self, Read};

/// Refuses more than `most_mib`, so that a wrong path cannot fill the memory.
pub fn read_text(source: impl Read, most_mib: u64) -> io::Result<String> {
    let (mut bytes, most) = (Vec::new(), most_mib << 20);
    if source.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        return Err(io::Error::other(format!("it is larger than {most_mib} MiB, which is the limit")));
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    // Windows PowerShell's > writes UTF-16. A legacy encoding can only have touched comments and descriptions.
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    };
    // Files that were joined have a byte order mark each.
    Ok(text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n"))
}
