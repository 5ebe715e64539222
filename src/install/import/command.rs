//! Recognizes the command lines that start an npm package or a script.

use std::path::Path;

use super::variables::is_variable_name;

/// Options of `npx` that do not change what runs.
const NEUTRAL_NPX_OPTIONS: &str = "-y --yes -q --quiet -s --silent --no-install --no --offline --prefer-offline \
    --prefer-online --ignore-existing --ignore-scripts --no-update-notifier --no-fund --no-audit --loglevel=";
/// Prefixes of options of `node` that a cell does not need.
const NEUTRAL_NODE_OPTIONS: &str = "--no-warnings --no-deprecation --disable-warning= --enable-source-maps --trace- \
    --experimental-strip-types --experimental-transform-types --experimental-modules --experimental-vm-modules \
    --experimental-sqlite --experimental-fetch --max-old-space-size= --use-system-ca";
/// Packages that only run the TypeScript file that follows them, which a cell does itself.
const SCRIPT_RUNNERS: [&str; 2] = ["tsx", "ts-node"];

/// What a command line runs.
#[derive(Debug, Eq, PartialEq)]
pub(super) enum Target {
    /// An install source that is not a path.
    Remote(String),
    /// A script or a package directory, as it was written.
    Path(String),
}

/// A command line, in the terms of an install.
#[derive(Debug, Eq, PartialEq)]
pub(super) struct Launch {
    pub target: Target,
    /// The package's `bin` that the command line names, if it names one.
    pub bin: Option<String>,
    pub args: Vec<String>,
    /// Assignments that a leading `env` makes.
    pub variables: Vec<(String, String)>,
    /// The values of Node's `--env-file`.
    pub env_files: Vec<String>,
}

impl Launch {
    fn new(target: Target, args: &[String]) -> Self {
        Self { target, bin: None, args: args.to_vec(), variables: Vec::new(), env_files: Vec::new() }
    }
}

/// The lower-case file name of `command`, without a Windows extension.
pub(super) fn get_program_name(command: &str) -> String {
    let name = command.rsplit(['/', '\\']).next().unwrap_or_default().to_lowercase();
    name.trim_end_matches(".exe").trim_end_matches(".cmd").to_owned()
}

/// Cursor accepts a whole command line as `command`. A path may contain spaces too.
pub(super) fn split_command(command: &str) -> Vec<String> {
    let words: Vec<String> = command.split_whitespace().map(str::to_owned).collect();
    let is_path = Path::new(command).exists() || words.first().is_some_and(|first| first.contains('\\'));
    if is_path { vec![command.to_owned()] } else { words }
}

/// Parses the program and arguments in `words`. The error says why plugcell does not run them, and quotes no value.
pub(super) fn parse_command(words: &[String]) -> Result<Launch, String> {
    let Some((program, args)) = words.split_first() else { return Err("its command is empty".to_owned()) };
    match (get_program_name(program).as_str(), args) {
        ("npx", _) => parse_npx(args),
        ("npm", [subcommand, rest @ ..]) if subcommand == "exec" || subcommand == "x" => {
            // Unlike npx, `npm exec` consumes a `--` after the package too.
            let mut launch = parse_npx(rest)?;
            if launch.args.first().is_some_and(|first| first == "--") {
                launch.args.remove(0);
            }
            Ok(launch)
        }
        ("node" | "nodejs", _) => parse_node(args),
        ("cmd", [option, rest @ ..]) if option.eq_ignore_ascii_case("/c") => parse_command(rest),
        ("env", [first, ..]) if !first.starts_with('-') => {
            let assignments = args.iter().map_while(|word| word.split_once('='));
            let assignments = assignments.take_while(|(name, _)| is_variable_name(name));
            let variables: Vec<_> = assignments.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
            Ok(Launch { variables: variables.clone(), ..parse_command(&args[variables.len()..])? })
        }
        ("plugcell", _) => Err("it runs plugcell already".to_owned()),
        (name, _) => Err(format!("its command is {}, not npx or node", get_option_name(name))),
    }
}

/// `option` without its value, which may be a secret.
fn get_option_name(option: &str) -> &str {
    option.split('=').next().unwrap_or_default()
}

fn parse_npx(mut args: &[String]) -> Result<Launch, String> {
    let mut packages = Vec::new();
    while let [option, rest @ ..] = args
        && option.starts_with('-')
    {
        args = rest;
        let is_neutral = |known: &str| known == option || known.ends_with('=') && option.starts_with(known);
        match (option.as_str(), rest) {
            ("--", _) => break,
            ("-p" | "--package", [package, rest @ ..]) => {
                packages.push(package.as_str());
                args = rest;
            }
            _ if option.starts_with("--package=") => packages.push(&option["--package=".len()..]),
            _ if option == "--yes=true" || NEUTRAL_NPX_OPTIONS.split(' ').any(is_neutral) => {}
            _ => return Err(format!("plugcell has no equivalent of npx's option {}", get_option_name(option))),
        }
    }
    let Some((first, args)) = args.split_first() else { return Err("npx is given no package".to_owned()) };
    match packages[..] {
        _ if SCRIPT_RUNNERS.contains(&first.split('@').next().unwrap_or_default()) => parse_node(args),
        [] => Ok(Launch::new(parse_package(first), args)),
        [package] => Ok(Launch { bin: Some(first.clone()), ..Launch::new(parse_package(package), args) }),
        _ => Err("npx is given several packages".to_owned()),
    }
}

fn parse_package(specifier: &str) -> Target {
    match specifier.strip_prefix("file:") {
        Some(path) => Target::Path(path.strip_prefix("//").unwrap_or(path).to_owned()),
        None if specifier.starts_with(['.', '/', '~']) => Target::Path(specifier.to_owned()),
        None if specifier.contains(':') => Target::Remote(specifier.to_owned()),
        None if specifier.contains('/') && !specifier.starts_with('@') => Target::Remote(format!("github:{specifier}")),
        None => Target::Remote(format!("npm:{}", specifier.strip_suffix("@latest").unwrap_or(specifier))),
    }
}

fn parse_node(mut args: &[String]) -> Result<Launch, String> {
    let mut env_files = Vec::new();
    while let [option, rest @ ..] = args
        && option.starts_with('-')
    {
        args = rest;
        match (option.as_str(), rest) {
            ("--", _) => break,
            ("--env-file", [file, rest @ ..]) => {
                env_files.push(file.clone());
                args = rest;
            }
            ("--import", [module, rest @ ..]) if SCRIPT_RUNNERS.contains(&module.as_str()) => args = rest,
            _ if option.starts_with("--env-file=") => env_files.push(option["--env-file=".len()..].to_owned()),
            _ if NEUTRAL_NODE_OPTIONS.split(' ').any(|prefix| option.starts_with(prefix)) => {}
            _ => return Err(format!("plugcell has no equivalent of node's option {}", get_option_name(option))),
        }
    }
    let Some((script, args)) = args.split_first() else { return Err("node is given no script".to_owned()) };
    Ok(Launch { env_files, ..Launch::new(Target::Path(script.clone()), args) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_lines_give_their_target_and_arguments() {
        let remote = |source: &str| Target::Remote(source.to_owned());
        for (line, expected_target, expected_args) in [
            ("npx -y @scope/server@latest -y /data", remote("npm:@scope/server"), "-y /data"),
            ("cmd /c npx.cmd --yes -q server@^1", remote("npm:server@^1"), ""),
            ("env A=1 /opt/bin/npx --package=server server-bin a", remote("npm:server"), "a"),
            ("npm exec -y server -- --stdio", remote("npm:server"), "--stdio"),
            ("npx user/repository", remote("github:user/repository"), ""),
            ("npx -y tsx src/main.ts a", Target::Path("src/main.ts".to_owned()), "a"),
            ("node --no-warnings --env-file .env main.js --port=1", Target::Path("main.js".to_owned()), "--port=1"),
        ] {
            let launch = parse_command(&split_command(line)).unwrap();
            assert_eq!((launch.target, launch.args.join(" ")), (expected_target, expected_args.to_owned()), "{line}");
        }
    }

    #[test]
    fn a_rejection_quotes_no_value() {
        for line in ["npx --registry=https://u:hunter2@host server", "node -e hunter2", "TOKEN=hunter2 npx a", "npx"] {
            assert!(!parse_command(&split_command(line)).unwrap_err().contains("hunter2"), "{line}");
        }
    }
}
