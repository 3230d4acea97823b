//! The bits of the packet mark that MoorLB uses.
//!
//! No bit is free everywhere. kube-proxy has 0xc000, the portmap plugin 0x2000, Calico 0xffff0000, Tailscale 0xff0000
//! and Cilium all the rest. But Cilium sets 0x1000 only together with some of 0xf00, as NetBird's 0x1bd00 does, and
//! wg-quick's 0xca6c lacks it. So that bit without the other four is a value that none of them makes.

use std::fmt;
use std::str::FromStr;

/// A value in some bits of the mark, written `0x1000/0x1f00` as for iptables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub value: u32,
    pub mask: u32,
}

/// What says that a packet is MoorLB's, and the further bits that number the links of return paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marks {
    pub own: Mark,
    pub link_bits: u32,
}

impl Default for Marks {
    fn default() -> Self {
        // Calico takes its bits from the low end, and reaches the top three only beside IPVS.
        Self { own: Mark { value: 0x1000, mask: 0x1f00 }, link_bits: 0xfc00_0000 }
    }
}

impl Marks {
    /// The mark of what goes by the tunnel. Connections bear it too.
    ///
    /// Every node routes by it. The lowest link bit keeps it apart from a program that happens to use MoorLB's value.
    pub fn for_tunnel(self) -> Mark {
        let lowest = self.free_bits().skip(1).last().unwrap_or(0);
        Mark { value: self.own.value | lowest, mask: self.own.mask | self.link_bits }
    }

    fn free_bits(self) -> impl Iterator<Item = u32> {
        (0..u32::BITS).rev().map(|position| 1 << position).filter(move |bit| self.link_bits & !self.own.mask & bit != 0)
    }

    /// What the connections that came in by a link have in their mark. It stays when the links are numbered anew.
    pub fn came_by_a_link(self) -> u32 {
        self.for_links(1).first().map_or(0, |mark| mark.value)
    }

    /// Distinct marks for up to `count` links. They take as few bits as they can, the highest first.
    pub fn for_links(self, count: usize) -> Vec<Mark> {
        let bits: Vec<u32> = self.free_bits().take((count + 1).next_power_of_two().ilog2() as usize).collect();
        let spread = |number: usize| -> u32 {
            bits.iter().enumerate().filter(|(place, _)| number >> place & 1 == 1).map(|(_, bit)| bit).sum()
        };
        let mask = self.own.mask | spread(usize::MAX);
        let marks = (1..1 << bits.len()).map(|number| Mark { value: self.own.value | spread(number), mask });
        marks.filter(|mark| mark.value != self.for_tunnel().value).take(count).collect()
    }
}

/// Reads bits in hexadecimal after `0x`, or else in decimal.
pub fn bits(text: &str) -> Result<u32, String> {
    let number = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16));
    number.map_err(|_| format!("{text:?} is not a 32-bit number such as 0x1000"))
}

impl FromStr for Mark {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (value, mask) = text.split_once('/').unwrap_or((text, text));
        let (value, mask) = (bits(value)?, bits(mask)?);
        if value == 0 {
            return Err("the value must not be 0, which every packet has".to_owned());
        }
        if value & !mask != 0 {
            return Err(format!("the value {value:#x} has bits outside the mask {mask:#x}"));
        }
        Ok(Self { value, mask })
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}/{:#x}", self.value, self.mask)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_known_program_makes_a_mark_that_looks_like_ours() {
        let cilium = (1..=0xf).flat_map(|magic| [0xffff_00ff, 0xffff_f0ff, 0x1001].map(|rest| magic << 8 | rest));
        let others = [0x4000, 0x8000, 0x2000, 0xffff_0000, 0x8_0000, 0xca6c, 0x1_bd00, 0x80, 0x3f];
        let Mark { value, mask } = Marks::default().own;
        assert!(cilium.chain(others).all(|mark: u32| mark & mask != value));
    }

    #[test]
    fn links_get_distinct_marks_from_as_few_bits_as_possible() {
        let marks = Marks::default();
        assert_eq!(marks.for_links(1)[0].to_string(), "0x80001000/0x80001f00");
        assert_eq!(marks.for_links(3)[1].to_string(), "0x40001000/0xc0001f00");
        let tunnel = marks.for_tunnel();
        assert_eq!(tunnel.to_string(), "0x4001000/0xfc001f00");
        for count in 0..100 {
            let all = marks.for_links(count);
            assert_eq!(all.iter().map(|mark| mark.value).collect::<BTreeSet<_>>().len(), count.min(62));
            assert!(
                all.iter()
                    .all(|mark| mark.value & tunnel.mask != tunnel.value && tunnel.value & mark.mask != mark.value)
            );
            assert!(all.iter().all(|mark| mark.value & !mark.mask == 0 && mark.value & 0x1f00 == 0x1000));
        }
        assert_eq!(Marks { link_bits: 0x1f00, ..marks }.for_links(3), []);
    }

    #[test]
    fn a_mark_that_would_match_all_packets_or_none_is_refused() {
        assert_eq!("0x40".parse(), Ok(Mark { value: 0x40, mask: 0x40 }));
        assert_eq!("1/0xf".parse(), Ok(Mark { value: 1, mask: 0xf }));
        assert!(
            ["0", "0/0xf", "0x10/0xf", "", "0x", "1/2/3", "0x100000000"].iter().all(|bad| bad.parse::<Mark>().is_err())
        );
    }
}
