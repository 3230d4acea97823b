//! Damages samples a little at a time, so that most of each still parses.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

const SPLINTERS: &[&str] = &[
    "",
    " ",
    "\n",
    "\r\n",
    "\t",
    "\0",
    "-",
    "–",
    "/",
    ":",
    "::",
    ".",
    ",",
    "(",
    ")",
    "!",
    "=",
    "\"",
    "'",
    "[",
    "]",
    "{",
    "}",
    "#",
    "&a ",
    "*a",
    "---\n",
    "é",
    "\u{feff}",
    "0",
    "-1",
    "255",
    "/0",
    "/32",
    "/128",
    "65535",
    "65536",
    "4294967296",
    "0.0.0.0",
    "255.255.255.255",
    "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff",
    "::ffff:192.0.2.1",
    "nodes",
];

/// Calls `check` with each sample, then with `count` damaged ones.
pub(crate) fn bytes(samples: &[impl AsRef<[u8]>], count: usize, mut check: impl FnMut(&[u8])) {
    let samples: Vec<_> = samples.iter().map(|sample| sample.as_ref().to_vec()).collect();
    run(&samples, count, damage_bytes, |bytes| check(bytes));
}

/// The same for one JSON value, of which whole strings, numbers and lists are damaged.
pub(crate) fn json(sample: Value, count: usize, check: impl FnMut(&Value)) {
    run(&[sample], count, damage_json, check);
}

fn run<T: Clone + Debug>(samples: &[T], count: usize, damage: fn(&mut T, &mut StdRng), mut check: impl FnMut(&T)) {
    samples.iter().for_each(&mut check);
    let scale = std::env::var("FUZZ_SCALE").map_or(1, |scale| scale.parse().expect("FUZZ_SCALE is a number"));
    let random = &mut StdRng::seed_from_u64(1);
    for mut input in samples.iter().cycle().take(count * scale).cloned() {
        (0..random.random_range(1..5)).for_each(|_| damage(&mut input, random));
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| check(&input))) {
            eprintln!("the input was {input:?}");
            resume_unwind(panic);
        }
    }
}

fn damage_bytes(bytes: &mut Vec<u8>, random: &mut StdRng) {
    let start = random.random_range(0..=bytes.len());
    let end = (start + random.random_range(0..4)).min(bytes.len());
    match random.random_range(0..10) {
        0 => bytes.truncate(start),
        1 => bytes.extend_from_within(start..),
        2..=4 => bytes[start..end].fill_with(|| random.random()),
        _ => drop(bytes.splice(start..end, SPLINTERS.choose(random).unwrap().bytes())),
    }
}

fn damage_json(value: &mut Value, random: &mut StdRng) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let name = fields.keys().nth(random.random_range(0..fields.len())).unwrap().clone();
            match random.random_ratio(1, 15) {
                true => drop(fields.remove(&name)),
                false => damage_json(&mut fields[&name], random),
            }
        }
        Value::Array(items) if !items.is_empty() => {
            let index = random.random_range(0..items.len());
            match random.random_range(0..15) {
                0 => drop(items.remove(index)),
                1 => items.push(items[index].clone()),
                _ => damage_json(&mut items[index], random),
            }
        }
        Value::String(text) if random.random_ratio(1, 4) => *text = (*SPLINTERS.choose(random).unwrap()).to_owned(),
        Value::String(text) => {
            let mut bytes = std::mem::take(text).into_bytes();
            damage_bytes(&mut bytes, random);
            *text = String::from_utf8_lossy(&bytes).into_owned();
        }
        Value::Number(_) => {
            let edges = [0, 1, -1, 32, 33, 128, 129, 255, 256, 65_535, 65_536, u32::MAX.into(), i64::MAX, i64::MIN];
            *value = json!(edges.choose(random));
        }
        Value::Bool(flag) => *flag = !*flag,
        _ => {}
    }
}
