//! A seeded fuzzer for the parsers that mqrun has of its own. Each has a test whose name begins with `fuzz_`.
//!
//! It damages sound samples, and the test checks what must hold of any input. `FUZZ_SEEDS=0..500` runs more than the
//! one seed that the tests do.

use std::panic::{AssertUnwindSafe, catch_unwind};

const INPUTS_FOR_A_SEED: usize = 10_000;
/// What lengths, numbers and JSON are made to go wrong by.
const TOKENS: [&[u8]; 18] = [
    b"\0\0\0\0",
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff\xff\xff\xff\xff",
    b"\x80\0\0\0\0\0\0\0",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\x7f",
    b"\x01",
    b"\x02",
    b"-1",
    b"9223372036854775807",
    b"1e999",
    b"null",
    b"\\ud800",
    b"\"",
    b"\\",
    b"[",
    b"{",
    b"},",
    "茶".as_bytes(),
];

pub fn seeds() -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("FUZZ_SEEDS") else { return 0..1 };
    let (first, end) = range.split_once("..").expect("FUZZ_SEEDS is a range, such as 0..500");
    first.parse().unwrap()..end.parse().unwrap()
}

/// One of the samples, with one to four changes.
pub fn damaged(samples: &[Vec<u8>], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = random.choice(samples).unwrap().clone();
    for _ in 0..random.usize(1..=4) {
        let at = random.usize(..=bytes.len());
        let until = |count: usize| bytes.len().min(at + count);
        let (token, other) = (random.choice(TOKENS).unwrap(), random.choice(samples).unwrap());
        let (replaced, new) = match random.u8(..8) {
            0..3 => (at..until(1), vec![random.u8(..)]),
            3 => (at..until(token.len()), token.to_vec()),
            4 => (at..at, token.to_vec()),
            5 => (at..until(random.usize(1..16)), Vec::new()),
            6 => (at..bytes.len(), Vec::new()),
            _ => (at..bytes.len(), other[random.usize(..=other.len())..].to_vec()),
        };
        bytes.splice(replaced, new);
    }
    bytes
}

/// `parse` says whether it accepted the input. Some must be, and some must not, or the samples are of no use.
pub fn run(samples: &[Vec<u8>], parse: impl Fn(&[u8]) -> bool) {
    assert!(samples.iter().all(|sample| parse(sample)), "a sample is not sound");
    for seed in seeds() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(seed), 0);
        for _ in 0..INPUTS_FOR_A_SEED {
            let input = damaged(samples, &mut random);
            match catch_unwind(AssertUnwindSafe(|| parse(&input))) {
                Ok(is_accepted) => accepted += usize::from(is_accepted),
                Err(_) => panic!("seed {seed} fails on b\"{}\"", input.escape_ascii()),
            }
        }
        assert!((1..INPUTS_FOR_A_SEED).contains(&accepted), "seed {seed}: {accepted} inputs were accepted");
    }
}
