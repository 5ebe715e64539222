//! Decides from its name whether a value is secret. Names are compared word by word, in the singular.

/// Secret wherever they occur in a word, as in `PGPASSWORD`.
const SECRET_STEMS: &str = "secret password passwd passphrase passcode credential authorization cookie mnemonic";
/// Words that contain one of [`SECRET_STEMS`] or end in `key`, with an unrelated meaning.
const UNRELATED_WORDS: &str = "secretary passwordless monkey donkey turkey hockey jockey whiskey hotkey";
/// Secret only as a name's last word: `dbPass`, but not `passRate`.
const FINAL_SECRET_WORDS: &str = "auth bearer cred jwt pass pat pin pw pwd";
/// Last words that say how a secret is encoded or sent, and are skipped: `keyPem`, `authHeader`.
const FORMAT_WORDS: &str = "b base data der header hex json pem raw string text value";
/// Last words that name a property of a secret, not the secret: `tokenUrl`, `passwordFile`.
const METADATA_WORDS: &str = "algorithm budget count dir directory domain enabled endpoint env expiry field file \
    format host id kind label length limit method mode name path policy port prefix provider region required scheme \
    scope size timeout ttl type uri url user username var variable version";
/// Before `key`, these words make it a credential even in the middle of a name: `API_KEY_BACKUP`.
const CREDENTIAL_MODIFIERS: &str = "access api app auth encryption license master private signing ssh";
/// Before `key`, these words make it an identifier or a keyboard's key.
const IDENTIFIER_MODIFIERS: &str = "cache column config dedup dedupe field foreign group id idempotency index issue \
    lookup map meta modifier object order partition primary project pub public range routing row setting shard \
    shortcut sort space state storage translation unique";
/// Before `token`, these words make it a unit of text or a cursor.
const TEXT_MODIFIERS: &str = "bos completion eos input max maximum min minimum num output pad page prompt stop total";

/// Whether a string under `name` is secret.
pub(super) fn is_secret_name(name: &str) -> bool {
    let words = split_words(name);
    !ends_with_metadata(&words) && (0..words.len()).any(|index| is_secret_word(&words, index))
}

/// Whether a number under `name` is secret too. It is under `password`, but is a quantity under `contextTokens`.
pub(crate) fn is_numeric_secret_name(name: &str) -> bool {
    let words = split_words(name);
    words.last().is_some_and(|last| !is_plural(last) && is_secret_word(&words, words.len() - 1))
}

/// Whether `name` describes a secret without being one, as `type` does inside `credentials`.
pub(super) fn is_metadata_name(name: &str) -> bool {
    ends_with_metadata(&split_words(name))
}

fn ends_with_metadata(words: &[String]) -> bool {
    // A URL that is called secret, such as a webhook's, is itself the credential.
    let is_secret_url = |last: &str| is_listed("uri url", last) && words.iter().any(|word| word == "secret");
    words.last().is_some_and(|last| is_listed(METADATA_WORDS, last) && !is_secret_url(last))
}

fn is_secret_word(words: &[String], index: usize) -> bool {
    let (word, is_last) = (get_singular(&words[index]), index + 1 == words.len());
    if is_listed(UNRELATED_WORDS, word) {
        return false;
    }
    // The modifier is the start of a compound such as `apikey`, or else the previous word.
    let find_modifier = |suffix: &str| match word.strip_suffix(suffix)? {
        "" => Some(words[..index].last().map_or("", String::as_str)),
        start => Some(start),
    };
    if SECRET_STEMS.split(' ').any(|stem| word.contains(stem)) {
        true
    } else if let Some(modifier) = find_modifier("key") {
        is_listed(CREDENTIAL_MODIFIERS, modifier) || (is_last && !is_listed(IDENTIFIER_MODIFIERS, modifier))
    } else if let Some(modifier) = find_modifier("token") {
        !is_listed(TEXT_MODIFIERS, modifier) && !is_listed("max min", &words[0])
    } else {
        is_last && is_listed(FINAL_SECRET_WORDS, word)
    }
}

fn is_listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word || listed == get_singular(word))
}

fn is_plural(word: &str) -> bool {
    word.ends_with('s') && !word.ends_with("ss")
}

fn get_singular(word: &str) -> &str {
    if is_plural(word) { &word[..word.len() - 1] } else { word }
}

/// Splits `name` at non-letters and at camel-case boundaries, in lower case, without trailing [`FORMAT_WORDS`].
fn split_words(name: &str) -> Vec<String> {
    let mut words = Vec::new();
    for part in name.split(|character: char| !character.is_ascii_alphabetic()).filter(|part| !part.is_empty()) {
        let (bytes, mut start) = (part.as_bytes(), 0);
        for (index, pair) in bytes.windows(2).enumerate() {
            // `APIToken` splits before its `T`, but `PATs` is one word.
            let starts_word = matches!(&bytes[index + 2..], [next, _, ..] if next.is_ascii_lowercase());
            if pair[1].is_ascii_uppercase() && (pair[0].is_ascii_lowercase() || starts_word) {
                words.push(part[start..=index].to_ascii_lowercase());
                start = index + 1;
            }
        }
        words.push(part[start..].to_ascii_lowercase());
    }
    while words.pop_if(|last| is_listed(FORMAT_WORDS, last)).is_some() {}
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plural_and_compound_names_are_secret() {
        let names = "key apiKey apiKeys apikey APIKey OPENAI_KEY API_KEY_BACKUP X-Api-Key keyPem privateKeyPem token \
            AUTH_TOKEN_2 accessTokens tokenForGithub Authorization authHeader cookie cookies passwd PGPASSWORD db.pass \
            DB_PWD clientSecret AWS_SECRET_ACCESS_KEY credentials GITHUB_PAT signingKeyBase64 SECRET_HOOK_URL";
        for name in names.split(' ') {
            assert!(is_secret_name(name), "{name}");
        }
    }

    #[test]
    fn similar_names_are_not_secret() {
        let names = "sortKey cacheKey primary_key publicKey hotkey keyboard keywords keyBindings monkey maxTokens \
            max_new_tokens tokenLimit tokenizer tokenUrl author authMode passwordFile passRate bypass secretary \
            SSH_AUTH_SOCK PATH value 密码";
        for name in names.split(' ') {
            assert!(!is_secret_name(name), "{name}");
        }
    }
}
