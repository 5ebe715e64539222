//! One commit of a git repository, through the operator's own `git` and so with their credentials.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use deno_semver::Version;
use percent_encoding::percent_decode_str;
use tokio::process::Command;
use url::Url;

use super::copy;
use super::source::without_credentials;
use crate::error::{Error, ErrorCode, Result};
use crate::store::files;
use crate::store::remote::http::DOWNLOAD_TIMEOUT;
use crate::store::remote::request::Request;

/// A git hook that runs plugcell sets these, and they would lead git to the hook's repository.
const REPOSITORY_VARIABLES: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"];

/// A credential helper that reads its environment. `printf` is a shell builtin, so its arguments are not listed.
const CREDENTIAL_HELPER: &str =
    r#"!f() { printf 'username=%s\npassword=%s\n' "$PLUGCELL_GIT_USERNAME" "$PLUGCELL_GIT_PASSWORD"; }; f"#;

struct Git<'a> {
    /// Has no credentials, because every user can read the arguments of a process.
    repository: &'a str,
    /// The repository's URL with its credentials, if it has any.
    authenticated_url: Option<Url>,
    directory: PathBuf,
}

/// `reference` is a branch, a tag, a commit, or `semver:` and a range of tags.
pub(super) async fn check_out(repository: &str, reference: Option<&str>, into: &Path) -> Result<PathBuf> {
    if let Some(invalid) = reference.filter(|reference| reference.starts_with(['-', '+'])) {
        return Err(Error::new(ErrorCode::InvalidInput, format!("\"{invalid}\" is not a branch, a tag or a commit")));
    }
    let authenticated_url = Url::parse(repository).ok().filter(|_| without_credentials(repository) != repository);
    let public_url = without_credentials(repository);
    let repository = public_url.as_str();
    let git = Git { repository, authenticated_url, directory: into.join("checkout") };
    files::create_private_dir(&git.directory)?;
    git.run(&["init", "--quiet", "--template="]).await?;
    let reference = match reference.and_then(|reference| reference.strip_prefix("semver:")) {
        Some(range) => git.find_highest_tag(range).await?,
        None => reference.unwrap_or("HEAD").to_owned(),
    };
    let mut commit = "FETCH_HEAD";
    // A plain web server cannot cut history short, and no server knows an abbreviated commit.
    if git.run(&["fetch", "--quiet", "--depth=1", "--", repository, &reference]).await.is_err()
        && let Err(error) = git.run(&["fetch", "--quiet", "--", repository, &reference]).await
    {
        if !reference.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(error);
        }
        git.run(&["fetch", "--quiet", "--", repository, "+refs/*:refs/theirs/*"]).await?;
        commit = &reference;
    }
    git.run(&["checkout", "--quiet", "--detach", commit]).await?;
    if git.directory.join(".gitmodules").is_file() {
        // A submodule's relative URL starts from the remote's.
        git.run(&["config", "--", "remote.origin.url", repository]).await?;
        git.run(&["submodule", "--quiet", "update", "--init", "--recursive"]).await?;
    }
    let (checkout, code) = (git.directory, into.join("code"));
    files::run_blocking(move || copy::copy_directory(&checkout, &code, &code).map(|()| code)).await
}

/// Passes the credentials of `url` to git by environment, for the origin of `url` only.
fn pass_credentials(command: &mut Command, url: &Url) {
    let section = format!("credential.{}", url.origin().ascii_serialization());
    // An empty value disables the operator's helpers, which would store the password. Without one, they may supply it.
    if url.password().is_some() {
        command.arg("-c").arg(format!("{section}.helper="));
    }
    command.arg("-c").arg(format!("{section}.helper={CREDENTIAL_HELPER}"));
    command.arg(format!("--config-env={section}.username=PLUGCELL_GIT_USERNAME"));
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    command.env("PLUGCELL_GIT_USERNAME", decode(url.username()));
    command.env("PLUGCELL_GIT_PASSWORD", decode(url.password().unwrap_or_default()));
}

impl Git<'_> {
    async fn find_highest_tag(&self, range: &str) -> Result<String> {
        let request = Request::new("tags", range)?;
        let listed = self.run(&["ls-remote", "--tags", "--refs", "--", self.repository]).await?;
        let tags = listed.lines().filter_map(|line| line.split_once("refs/tags/")).map(|(_, tag)| tag);
        let versions = tags.filter_map(|tag| Some((Version::parse_from_npm(tag).ok()?, tag)));
        let highest = versions.filter(|(version, _)| request.accepts(version)).max();
        let none = || Error::new(ErrorCode::NotFound, format!("no tag of {} matches {range}", self.repository));
        highest.map(|(_, tag)| format!("refs/tags/{tag}")).ok_or_else(none)
    }

    async fn run(&self, arguments: &[&str]) -> Result<String> {
        let failed =
            |why: String| Error::new(ErrorCode::Unavailable, format!("cannot fetch {}: {why}", self.repository));
        let mut command = Command::new("git");
        // The files must be the committed bytes, which a manifest's hash is of.
        for setting in
            ["core.hooksPath=/dev/null", "core.autocrlf=false", "http.lowSpeedLimit=1", "http.lowSpeedTime=30"]
        {
            command.args(["-c", setting]);
        }
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        if let Some(url) = &self.authenticated_url {
            pass_credentials(&mut command, url);
        }
        command.env("GIT_TERMINAL_PROMPT", "0");
        // The repository chooses the URLs of its submodules, and git's own policy keeps those from local paths.
        if arguments.first() != Some(&"submodule") {
            command.env("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh");
        }
        command.args(arguments).current_dir(&self.directory).stdin(Stdio::null()).kill_on_drop(true);
        let output = tokio::time::timeout(DOWNLOAD_TIMEOUT, command.output())
            .await
            .map_err(|_| failed(format!("git timed out after {} s", DOWNLOAD_TIMEOUT.as_secs())))?;
        let output = output.map_err(|cause| failed(format!("git cannot be run: {cause}")))?;
        if !output.status.success() {
            return Err(failed(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
