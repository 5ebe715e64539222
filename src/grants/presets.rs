//! What well-known programs need of the user's own files.

use std::str::FromStr;

use super::Permission;

/// A bundle of grants for one program: `git`, `aws`, `docker`, `kubectl` or `browser`.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Preset(&'static (&'static str, &'static str));

const PRESETS: &[(&str, &str)] = &[
    ("git", "read:~/.gitconfig read:~/.config/git env:GIT_AUTHOR_* env:GIT_COMMITTER_*"),
    ("aws", "read:~/.aws env:AWS_*"),
    ("docker", "read:~/.docker net:unix:/var/run/docker.sock env:DOCKER_*"),
    ("kubectl", "read:~/.kube env:KUBECONFIG"),
    (
        "browser",
        "run:chromium run:chromium-browser run:chrome run:google-chrome run:google-chrome-stable run:headless_shell \
         read:/usr/bin/chromium read:/usr/bin/chromium-browser read:/usr/bin/google-chrome \
         read:/usr/bin/google-chrome-stable read:/usr/lib/chromium read:/usr/lib64/chromium-browser \
         read:/opt/google/chrome read:~/.cache/ms-playwright read:~/.cache/puppeteer",
    ),
];

impl Preset {
    pub(crate) const GIT: Self = Self(&PRESETS[0]);
    pub(crate) const BROWSER: Self = Self(&PRESETS[4]);

    pub(super) fn list_all() -> impl Iterator<Item = Self> {
        PRESETS.iter().map(Self)
    }

    /// The program that it is for.
    pub fn name(self) -> &'static str {
        self.0.0
    }

    /// What it grants.
    pub fn permissions(self) -> impl Iterator<Item = Permission> {
        self.0.1.split(' ').map(|text| text.parse().expect("a valid permission"))
    }
}

impl FromStr for Preset {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        PRESETS.iter().find(|(known, _)| *known == name).map(Self).ok_or_else(|| {
            let known: Vec<&str> = PRESETS.iter().map(|(known, _)| *known).collect();
            format!("there is no preset \"{name}\"; there are {}", known.join(", "))
        })
    }
}
