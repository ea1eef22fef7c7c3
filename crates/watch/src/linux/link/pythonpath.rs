//! When `PYTHONPATH` may carry the agent, to a Python in which memwarden is not installed.
//!
//! The agent takes itself out of the variable before any of the job's code runs. But a shell would see it first, and
//! `${PYTHONPATH:-.}` would then mean something else. So it is set only for a command that starts Python directly.

use memwarden_judge::common::text::file_name;
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

/// Programs that run the rest of their command line, and neither read `PYTHONPATH` nor start a shell.
const WRAPPERS: [&str; 18] = [
    "chrt", "env", "ionice", "mpiexec", "mpirun", "nice", "nohup", "nsys", "numactl", "prlimit", "setsid", "srun",
    "stdbuf", "strace", "taskset", "time", "timeout", "uv",
];
const SHELLS: [&str; 9] = ["ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"];
/// A launch script is read up to this size.
const MAX_SCRIPT_BYTES: u64 = 256 << 10;
/// The kernel reads this much of a `#!` line.
const MAX_SHEBANG_BYTES: u64 = 256;

/// The value to set, if any. `is_needed` is for options that are useless without the agent. With it, the variable is
/// set for any command that does not appear to use it.
pub fn with_agent(agent: &Path, command: &[OsString], is_needed: bool) -> Option<OsString> {
    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    let words: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
    if !leads_to_python(&words).unwrap_or_else(|| is_needed && !mentions_variable(&words)) {
        return None;
    }
    let mut value = OsString::from(agent);
    if let Some(theirs) = std::env::var_os("PYTHONPATH") {
        value.push(":");
        // An empty entry would add the working directory to the path, so an empty value is written as a second agent
        // entry.
        value.push(if theirs.is_empty() { agent.as_os_str() } else { &theirs });
    }
    Some(value)
}

/// Whether the Python that comes first will load the agent, or `None` if something else comes first.
fn leads_to_python(words: &[&str]) -> Option<bool> {
    let candidates = if WRAPPERS.contains(&file_name(words.first()?)) { words.len() } else { 1 };
    for (index, word) in words.iter().enumerate().take(candidates) {
        let start = beginning(word, MAX_SHEBANG_BYTES);
        if let Some(script) = start.strip_prefix("#!") {
            // Where the interpreter's path is too long for a `#!` line, pip has a shell run it at once.
            let line = script.lines().find(|line| line.starts_with("'''exec' ")).or(script.lines().next())?;
            let words: Vec<_> = line.split_whitespace().collect();
            let python = words.iter().position(|word| word.contains("python"))?;
            return Some(reads_environment(&words[python + 1..]));
        } else if file_name(word).starts_with("python") || (index > 0 && word.ends_with(".py")) {
            return Some(reads_environment(&words[index + 1..]));
        } else if SHELLS.contains(&file_name(word)) {
            return None;
        }
    }
    None
}

/// With `-E`, `-I` or `-S` no agent starts, and so none would restore the variable.
fn reads_environment(arguments: &[&str]) -> bool {
    let mut arguments = arguments.iter();
    while let Some(letters) = arguments.next().and_then(|word| word.strip_prefix('-')) {
        match letters.char_indices().find(|(_, letter)| "EIScmWX".contains(*letter)) {
            Some((_, 'E' | 'I' | 'S')) => return false,
            Some((_, 'c' | 'm')) => break,
            Some((at, _)) if at + 1 == letters.len() => _ = arguments.next(),
            _ => {}
        }
    }
    true
}

fn mentions_variable(words: &[&str]) -> bool {
    let words = words.iter().flat_map(|word| word.split_whitespace());
    words
        .into_iter()
        .any(|word| word.contains("PYTHONPATH") || beginning(word, MAX_SCRIPT_BYTES).contains("PYTHONPATH"))
}

/// The start of the file that a word names, on `PATH` or else here. A pipe or a device is never opened.
fn beginning(word: &str, max_bytes: u64) -> String {
    let path = std::env::var_os("PATH").filter(|_| !word.contains('/')).unwrap_or_default();
    let places = std::env::split_paths(&path).map(|directory| directory.join(word)).chain([word.into()]);
    let mut bytes = Vec::new();
    if let Some(Ok(file)) = places.into_iter().find(|place| place.is_file()).map(std::fs::File::open) {
        let _ = file.take(max_bytes).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_leads_straight_to_python_gets_the_variable() {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("python3", "\x7fELF"),
            ("torchrun", "#!/opt/env/bin/python3.12\nimport sys"),
            ("long", "#!/bin/sh\n'''exec' /opt/env/bin/python \"$0\" \"$@\""),
            ("isolated", "#!/usr/bin/python3 -sE\n"),
            ("python-shim", "#!/bin/bash\nexec python"),
            ("plain.sh", "python train.py"),
            ("reads.sh", "#!/bin/sh\nexport PYTHONPATH=${PYTHONPATH:-.}"),
        ] {
            std::fs::write(directory.path().join(name), text).unwrap();
        }
        let is_set = |command: &str, is_needed| {
            let words = command.split(' ').map(|word| word.replace("./", &format!("{}/", directory.path().display())));
            with_agent(Path::new("/agent"), &words.map(OsString::from).collect::<Vec<_>>(), is_needed).is_some()
        };
        let always = ["./python3 -u -W ignore x.py -I", "./python3 -mISort", "./torchrun x.py", "./long"];
        let wrapped = ["timeout 5 nice ./python3", "uv run train.py", "srun -n 2 ./torchrun"];
        let if_needed = ["sh ./plain.sh", "./python-shim", "srun sh ./plain.sh ./python3", "make python"];
        let never =
            ["./python3 -I x.py", "./python3 -X dev -uS", "./isolated", "./reads.sh ./python3", "sh ./reads.sh"];
        for (commands, expected) in
            [(&always[..], [true, true]), (&wrapped, [true, true]), (&if_needed, [false, true]), (&never, [false; 2])]
        {
            for command in commands {
                assert_eq!([is_set(command, false), is_set(command, true)], expected, "{command}");
            }
        }
    }
}
