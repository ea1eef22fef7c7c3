//! Keeping secrets out of the recorded command line. When in doubt, it masks.

use memwarden_judge::common::text::shortened;

const MASK: &str = "***";
const MAX_WORDS: usize = 256;
const MAX_CHARACTERS: usize = 1024;
/// Commands are opened inside commands this deep, as in `srun bash -c "ssh host '…'"`.
const MAX_NESTING: u32 = 4;
/// A name is treated as a secret's if its last part is one of these.
const SECRET_NAMES: [&str; 9] =
    ["pass", "pwd", "key", "auth", "authorization", "bearer", "credential", "credentials", "sig"];
/// A name is also treated as a secret's if it ends with one of these.
const SECRET_ENDINGS: [&str; 9] =
    ["token", "secret", "password", "passwd", "passphrase", "signature", "apikey", "accesskey", "secretkey"];
const TOKEN_PREFIXES: [&str; 8] = ["hf_", "sk-", "ghp_", "github_pat_", "glpat-", "xoxb-", "AKIA", "eyJ"];
/// The shortest of those tokens, an AWS key id.
const MIN_TOKEN_CHARACTERS: usize = 20;

/// Masks the values of options, variables and keys named like secrets, passwords in URLs, and well-known tokens,
/// also inside a word that holds a whole shell command.
pub fn masked(command: &[String]) -> Vec<String> {
    let words = mask_words(&command[..command.len().min(MAX_WORDS)], 0);
    words.iter().map(|word| shortened(word, MAX_CHARACTERS)).collect()
}

fn mask_words(words: &[String], depth: u32) -> Vec<String> {
    let (mut value_follows, mut command_follows) = (false, false);
    let mask = |word: &String| {
        // A line that goes on after a backslash leaves an empty word.
        if word.is_empty() {
            return String::new();
        }
        let is_value = value_follows && !word.starts_with("--");
        let is_option = word.starts_with('-') && !word.contains('=');
        let announces = is_option || word.ends_with(':') || word.eq_ignore_ascii_case("bearer");
        value_follows = announces && !word.contains(char::is_whitespace) && names_a_secret(word);
        // As in `sh -c` and `bash -lc`.
        let is_command = std::mem::replace(&mut command_follows, is_option && word.ends_with('c'));
        if is_value { MASK.to_owned() } else { mask_text(word, is_command, depth) }
    };
    words.iter().map(mask).collect()
}

fn mask_text(text: &str, is_command: bool, depth: u32) -> String {
    // A secret's value is masked whole, with any spaces. In a shell command, a space ends the assignment instead.
    let is_secret = |name: &str| !name.contains(char::is_whitespace) && names_a_secret(name);
    let is_pair = !is_command && text.split_once('=').is_some_and(|(name, _)| is_secret(name));
    if is_pair || !text.contains(char::is_whitespace) {
        return mask_word(text);
    }
    if depth == MAX_NESTING {
        return MASK.to_owned();
    }
    // A text with no secret keeps its own spelling.
    let masked_as = |text: String, words: Vec<String>| {
        let hidden = mask_words(&words, depth + 1);
        if hidden == words { text } else { hidden.join(" ") }
    };
    // Split it as a shell would, and then into plain words, since it may not be a command or may hold comments.
    let text = masked_as(text.to_owned(), shlex::split(text).unwrap_or_default());
    let words = text.split_whitespace().map(str::to_owned).collect();
    masked_as(text, words)
}

fn names_a_secret(name: &str) -> bool {
    let part = name.rsplit(|c: char| !c.is_ascii_alphanumeric()).find(|part| !part.is_empty()).unwrap_or_default();
    let is_hump = |pair: &[u8]| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase();
    let last_hump = &part[part.as_bytes().windows(2).rposition(is_hump).map_or(0, |at| at + 1)..];
    SECRET_NAMES.iter().any(|secret| last_hump.eq_ignore_ascii_case(secret))
        || SECRET_ENDINGS.iter().any(|ending| part.to_ascii_lowercase().ends_with(ending))
}

fn mask_word(word: &str) -> String {
    let word = without_url_password(word);
    let named = word.match_indices(['=', ':']).find(|(at, _)| at + 1 < word.len() && names_a_secret(&word[..*at]));
    let word = named.map_or(word.clone(), |(at, _)| format!("{}{MASK}", &word[..=at]));
    let pieces = word.split(|c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c));
    pieces.filter(|piece| is_token(piece)).fold(word.clone(), |word, token| word.replace(token, MASK))
}

/// A password may hold `/` and `@` that nobody has escaped.
fn without_url_password(word: &str) -> String {
    let hidden = word.split_once("://").and_then(|(scheme, rest)| {
        let (user, host) = rest.rsplit_once('@')?;
        let first_part = user.split('/').next()?;
        (first_part == user || first_part.contains(':')).then(|| format!("{scheme}://{MASK}@{host}"))
    });
    hidden.unwrap_or(word.to_owned())
}

fn is_token(piece: &str) -> bool {
    let has_prefix = TOKEN_PREFIXES.iter().any(|prefix| piece.starts_with(prefix));
    has_prefix && piece.len() >= MIN_TOKEN_CHARACTERS && !piece.ends_with(".py")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(words: &[&str]) -> String {
        masked(&words.iter().map(|word| word.to_string()).collect::<Vec<_>>()).join(" ")
    }

    #[test]
    fn secrets_go_and_the_rest_stays() {
        let cases: [(&[&str], &str); _] = [
            (&["--hub_token", "a b", "--max_tokens", "9"], "--hub_token *** --max_tokens 9"),
            (&["--api-key=a b", "--tokenizer=gpt2"], "--api-key=*** --tokenizer=gpt2"),
            (&["sh", "-c", "HF_TOKEN=abc python t.py --password x"], "sh -c HF_TOKEN=*** python t.py --password ***"),
            (&["--db", "postgres://me:pw@db/x"], "--db postgres://***@db/x"),
            (&["hf_abcdefghijklmnopqrstuv", "hf_train.py"], "*** hf_train.py"),
            (&["-H", "Authorization: Bearer abc"], "-H Authorization: *** ***"),
            (&["--use_auth_token", "--lr", "3"], "--use_auth_token --lr 3"),
            (&["sh", "-c", "a  'b c' | d", "--monkey", "e"], "sh -c a  'b c' | d --monkey e"),
            (&["git+https://host/repo@main"], "git+https://host/repo@main"),
        ];
        for (words, expected) in cases {
            assert_eq!(mask(words), expected);
        }
    }

    #[test]
    fn no_spelling_leaks_however_deep_in_shell_commands() {
        let spellings = [
            "--token  S3CR3T",
            "--token \\\n  S3CR3T",
            "--password 'two S3CR3T'",
            "PASSWORD='two S3CR3T' python",
            "login 'hf_S3CR3Taaaaaaaaaaaaaaaaaaaaaaaa'",
            "'postgres://me:S3CR3T@db/x?ssl_key=k.pem'",
            "postgres://me:a/b@S3CR3T@db/x",
            "--secretKey S3CR3T",
            "--wandb.api_key S3CR3T",
            r#"--config '{"api_key":"S3CR3T"}'"#,
            r#"--config '{"lr": 1, "apiKey": "two S3CR3T"}'"#,
            "'https://bucket/x?X-Amz-Signature=S3CR3T'",
            "'https://blob/x?sv=1&sig=S3CR3T'",
            "'# --token S3CR3T'",
        ];
        for spelling in spellings {
            let mut command = format!("train {spelling}");
            for _ in 0..=MAX_NESTING {
                let words = shlex::split(&command).unwrap();
                assert!(!masked(&words).concat().contains("S3CR3T"), "{command} gave {:?}", masked(&words));
                command = format!("sh -c {}", shlex::try_quote(&command).unwrap());
            }
        }
    }
}
