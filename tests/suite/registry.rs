//! A loopback server that speaks npm's registry protocol and serves files, and a world that uses it.

use std::collections::HashMap;
use std::io::Write;
use std::process::Command;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use sha2::{Digest, Sha512};

use crate::support::{Ran, Server, World, respond};

pub type Files<'a> = [(&'a str, &'a str)];

/// A gzipped tar archive of entries, each with its type. Names go in unchecked, as a hostile packer's would.
pub fn raw_tarball(entries: &[(&str, tar::EntryType, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default()));
    for (name, kind, contents) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(*kind);
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        if kind.is_symlink() || kind.is_hard_link() {
            header.set_link_name("../..").unwrap();
        }
        header.set_cksum();
        archive.append(&header, *contents).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

/// Files under `package/`, as npm packs them.
pub fn tarball(files: &Files) -> Vec<u8> {
    let names: Vec<String> = files.iter().map(|(name, _)| format!("package/{name}")).collect();
    let entries = names.iter().zip(files).map(|(name, (_, text))| (&**name, tar::EntryType::Regular, text.as_bytes()));
    raw_tarball(&entries.collect::<Vec<_>>())
}

pub fn zip(files: &Files) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, text) in files {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// A server whose answers a test changes as it goes. Any other path is a 404.
pub struct Site {
    pub server: Server,
    answers: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    listings: Mutex<HashMap<String, Value>>,
}

impl Site {
    pub fn new() -> Self {
        let answers = Arc::<Mutex<HashMap<String, Vec<u8>>>>::default();
        let shared = Arc::clone(&answers);
        let server = Server::start(move |request| {
            let path = request.path.split('?').next().unwrap();
            shared.lock().unwrap().get(path).cloned().unwrap_or_else(|| respond(404, &[], ""))
        });
        Self { server, answers, listings: Mutex::default() }
    }

    /// Answers a path with these raw bytes, and gives its URL.
    pub fn answer(&self, path: &str, response: Vec<u8>) -> String {
        self.answers.lock().unwrap().insert(path.to_owned(), response);
        self.server.url(path)
    }

    pub fn file(&self, path: &str, body: impl AsRef<[u8]>) -> String {
        self.answer(path, respond(200, &[], body))
    }

    /// From now on a path's connection is cut short of its last bytes.
    pub fn cut(&self, path: &str) {
        let mut answers = self.answers.lock().unwrap();
        let response = answers.get_mut(path).unwrap();
        response.truncate(response.len() - 10);
    }

    /// Publishes `name@version`, as the latest, with these further fields of its `package.json`.
    /// Gives its tarball's path.
    pub fn publish(&self, id: &str, mut fields: Value, files: &Files) -> String {
        let (name, version) = id.rsplit_once('@').unwrap();
        (fields["name"], fields["version"]) = (name.into(), version.into());
        let bytes = tarball(&[files, &[("package.json", &fields.to_string())]].concat());
        let path = format!("/{name}/-/{version}.tgz");
        let integrity = format!("sha512-{}", BASE64_STANDARD.encode(Sha512::digest(&bytes)));
        fields["dist"] = json!({ "tarball": self.file(&path, bytes), "integrity": integrity });
        let mut listings = self.listings.lock().unwrap();
        let listing = listings.entry(name.to_owned()).or_insert_with(|| json!({ "name": name }));
        (listing["versions"][version], listing["dist-tags"]["latest"]) = (fields, version.into());
        self.file(&format!("/{}", name.replace('/', "%2f")), listing.to_string());
        path
    }

    pub fn requests(&self) -> usize {
        self.server.seen().len()
    }
}

/// A world whose operator has made one [`Site`] the npm registry, JSR and the marketplace.
pub struct Online {
    pub world: World,
    pub site: Site,
}

impl Online {
    pub fn new() -> Self {
        let (world, site) = (World::new(), Site::new());
        world.write("home/.npmrc", format!("registry={}\n", site.server.url("/")));
        Self { world, site }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let (mut command, url) = (self.world.command(arguments), self.site.server.url("/"));
        for name in ["npm_config_registry", "npm_config_userconfig", "npm_config_globalconfig", "npm_config_prefix"] {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        command.env("PREFIX", self.world.path("prefix"));
        command.env("JSR_NPM_URL", &url).env("PLUGCELL_MARKETPLACE", &url).env("NO_PROXY", "*");
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    /// The value of a call that must succeed.
    #[track_caller]
    pub fn value(&self, arguments: &[&str]) -> Value {
        self.run(&[&["call", "--json"], arguments].concat()).ok().json()["value"].take()
    }
}
