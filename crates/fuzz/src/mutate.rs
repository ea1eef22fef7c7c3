//! Changes that mostly leave a line well formed, and so reach the code behind the parser.

use fastrand::Rng;
use std::ops::Range;

const NUMBERS: [&str; 14] = [
    "0",
    "1",
    "2",
    "-1",
    "0.5",
    "1e-300",
    "1e308",
    "9999999999",
    "2147483647",
    "4294967295",
    "9223372036854775807",
    "18446744073709551615",
    "null",
    "max",
];
const WORDS: [&str; 10] = ["", "host", "shm", "cuda:0", "true", "false", "..", "é字🙂", "\\u001b[2J\\n", "</script>"];

pub fn mutate(input: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut lines: Vec<Vec<u8>> = input.split(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect();
    for _ in 0..1 << rng.u8(..6) {
        // Long lines are rare, and have the most in them.
        let [one, other] = [(); 2].map(|()| rng.usize(..lines.len()));
        let at = if lines[other].len() > lines[one].len() { other } else { one };
        match rng.u8(..12) {
            0 => lines.swap(one, other),
            1 => lines.insert(one, lines[other].clone()),
            2 if lines.len() > 1 => _ = lines.remove(one),
            3 => lines.truncate(one.max(other) + 1),
            4 if !lines[at].is_empty() => {
                let column = rng.usize(..lines[at].len());
                lines[at][column] = rng.u8(..);
            }
            5 | 6 => replace_a_run(&mut lines[at], u8::is_ascii_alphabetic, &WORDS, rng),
            _ => replace_a_run(&mut lines[at], |byte| byte.is_ascii_digit() || *byte == b'.', &NUMBERS, rng),
        }
    }
    lines.join(&b'\n')
}

fn replace_a_run(line: &mut Vec<u8>, belongs: fn(&u8) -> bool, choices: &[&str], rng: &mut Rng) {
    let (mut runs, mut start): (Vec<Range<usize>>, _) = (Vec::new(), 0);
    for run in line.chunk_by(|a, b| belongs(a) == belongs(b)) {
        runs.extend(belongs(&run[0]).then(|| start..start + run.len()));
        start += run.len();
    }
    if let Some((run, choice)) = rng.choice(runs).zip(rng.choice(choices)) {
        line.splice(run, choice.bytes());
    }
}
