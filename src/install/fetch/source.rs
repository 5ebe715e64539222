//! The sources that a plugin can be installed from, as the command line spells them.

use std::path::{Path, PathBuf};
use std::{env, fmt};

use url::Url;

use crate::error::{Error, ErrorCode, Result};
use crate::grants::NetScope;
use crate::store::remote::http::format_url;
use crate::store::remote::request::Request;

const MARKETPLACE: &str = "https://cortexprism.io";
const ARCHIVE_EXTENSIONS: [&str; 5] = ["allp", "zip", "tgz", "gz", "tar"];

#[derive(Clone, Debug)]
pub(super) enum Kind {
    /// A directory, an entry file or a manifest.
    Path(PathBuf),
    Archive(PathBuf),
    Package(Request),
    /// The request's name is the plugin's slug.
    Marketplace {
        server: Url,
        request: Request,
    },
    Git {
        repository: String,
        reference: Option<String>,
    },
    /// A module, an archive or a manifest.
    Url(Url),
}

#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub(super) kind: Kind,
    text: String,
}

fn create_input_error(message: String) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}

fn parse_url(text: &str) -> Result<Url> {
    Url::parse(text).map_err(|cause| create_input_error(format!("\"{text}\" is not a URL: {cause}")))
}

impl Source {
    pub fn parse(text: &str) -> Result<Self> {
        let (address, fragment) =
            text.split_once('#').map_or((text, None), |(address, fragment)| (address, Some(fragment)));
        let git = |repository: &str| Kind::Git {
            repository: repository.to_owned(),
            reference: fragment.filter(|fragment| !fragment.is_empty()).map(str::to_owned),
        };
        let kind = match address.split_once(':').unwrap_or_default() {
            ("npm" | "jsr", _) => match Request::parse(text)? {
                (request, None) => Kind::Package(request),
                (_, Some(subpath)) => {
                    return Err(create_input_error(format!("name a whole package, without \"/{subpath}\"")));
                }
            },
            ("marketplace", listing) => return Self::marketplace(listing),
            ("github", repository) => git(&format!("https://github.com/{}.git", repository.trim_end_matches(".git"))),
            ("git" | "ssh", _) => git(address),
            ("git+ssh", rest) if is_scp_address(rest.trim_start_matches('/')) => git(rest.trim_start_matches('/')),
            ("git+http" | "git+https" | "git+ssh" | "git+file", _) => git(&address["git+".len()..]),
            (user_and_host, _) if user_and_host.starts_with("git@") => git(address),
            (user_and_host, path) if is_ssh_login(user_and_host) && path.ends_with(".git") => git(address),
            ("http" | "https" | "file", _) => match parse_url(text)? {
                url if is_repository(&url) => git(address),
                url if url.scheme() != "file" => Kind::Url(url),
                url => {
                    return Ok(Self::path(
                        &url.to_file_path().map_err(|()| create_input_error(format!("{url} is not a path")))?,
                    ));
                }
            },
            (scheme, rest) if rest.starts_with("//") => {
                let error = create_input_error(format!("plugins cannot be installed from {scheme}: URLs"));
                return Err(error.with_help("name a path, npm:, jsr:, marketplace:, a git URL or an https: URL"));
            }
            _ => return Ok(Self::path(text.as_ref())),
        };
        Ok(Self { kind, text: text.to_owned() })
    }

    fn path(path: &Path) -> Self {
        let path = std::path::absolute(path)
            .map_or_else(|_| path.to_owned(), |path| crate::grants::directories::resolve_real_path(&path));
        let is_archive = path
            .extension()
            .is_some_and(|ours| ARCHIVE_EXTENSIONS.iter().any(|known| ours.eq_ignore_ascii_case(known)));
        let text = path.display().to_string();
        Self { kind: if is_archive && !path.is_dir() { Kind::Archive(path) } else { Kind::Path(path) }, text }
    }

    /// Reads `slug[@range]`, with `<host>/plugins/` or `<URL>/plugins/` before it for another server.
    fn marketplace(listing: &str) -> Result<Self> {
        let configured = env::var("PLUGCELL_MARKETPLACE").ok().filter(|url| !url.is_empty());
        let (server, slug) =
            listing.rsplit_once("/plugins/").unwrap_or((configured.as_deref().unwrap_or(MARKETPLACE), listing));
        let server = server.trim_end_matches('/');
        let is_local = server.parse().is_ok_and(|scope: NetScope| scope.is_private());
        let server = match server.contains("://") {
            true => server.to_owned(),
            false => format!("{}://{server}", if is_local { "http" } else { "https" }),
        };
        let (name, range) = slug.split_once('@').unwrap_or((slug, "*"));
        let kind = Kind::Marketplace { server: parse_url(&format!("{server}/"))?, request: Request::new(name, range)? };
        Ok(Self { kind, text: format!("marketplace:{server}/plugins/{slug}") })
    }

    /// What parses to the same source from any directory. It may hold credentials, unlike what is displayed.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether a host can load it as it is.
    pub fn is_path(&self) -> bool {
        matches!(self.kind, Kind::Path(_))
    }

    pub fn is_package(&self) -> bool {
        matches!(self.kind, Kind::Package(_))
    }

    /// A name for its directory.
    pub(super) fn get_label(&self) -> String {
        let path = match &self.kind {
            Kind::Path(path) | Kind::Archive(path) => path.to_str().unwrap_or_default(),
            Kind::Package(request) | Kind::Marketplace { request, .. } => &request.name,
            Kind::Git { repository, .. } => repository,
            Kind::Url(url) => url.path(),
        };
        let stems = path.rsplit(['/', ':']).filter_map(|segment| Path::new(segment).file_stem()?.to_str());
        let mut stems = stems.map(|stem| stem.trim_end_matches(".tar").trim_start_matches('.'));
        stems.find(|stem| !["", "mod", "index", "main", "manifest"].contains(stem)).unwrap_or("plugin").to_owned()
    }

    /// Whether it may take over the settings and data of a plugin that came from `earlier`: it is
    /// the operator's own file, or comes from the same publisher.
    pub fn succeeds(&self, earlier: &Self) -> bool {
        match (&self.kind, &earlier.kind) {
            (Kind::Path(_) | Kind::Archive(_), _) => true,
            (Kind::Package(ours), Kind::Package(theirs)) => ours.name == theirs.name,
            (Kind::Marketplace { server, request }, Kind::Marketplace { server: theirs, request: earlier }) => {
                server == theirs && request.name == earlier.name
            }
            (Kind::Git { repository: ours, .. }, Kind::Git { repository: theirs, .. }) => ours == theirs,
            (Kind::Url(ours), Kind::Url(theirs)) => ours.join(".") == theirs.join("."),
            _ => false,
        }
    }

    /// Where a plugin that this one needs is found: in the same registry, or in a directory beside it.
    pub fn sibling(&self, name: &str, range: &str) -> Option<Result<Self>> {
        let text = match &self.kind {
            Kind::Package(request) if request.name.starts_with("@jsr/") => format!("jsr:{name}@{range}"),
            Kind::Package(_) => format!("npm:{name}@{range}"),
            Kind::Marketplace { server, .. } => format!("marketplace:{server}plugins/{name}@{range}"),
            Kind::Path(path) | Kind::Archive(path) if !name.contains('/') => {
                let beside = path.with_file_name(name);
                let extension = path.extension().filter(|_| path.is_file());
                let alike = extension.map(|extension| beside.with_added_extension(extension));
                return alike.into_iter().chain([beside]).find(|path| path.exists()).map(|path| Ok(Self::path(&path)));
            }
            _ => return None,
        };
        Some(Self::parse(&text))
    }
}

/// Whether `text` is `user@host`.
fn is_ssh_login(text: &str) -> bool {
    text.split_once('@').is_some_and(|(user, host)| !user.is_empty() && !host.is_empty()) && !text.contains('/')
}

/// Whether `address` is `[user@]host:path`, and not the rest of a URL with a port.
fn is_scp_address(address: &str) -> bool {
    let authority = address.split('/').next().unwrap_or_default();
    let host = authority.rsplit(['@', ']']).next().unwrap_or_default();
    host.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err())
}

/// A forge's page of a repository is its git URL too.
fn is_repository(url: &Url) -> bool {
    let path = url.path().trim_matches('/');
    let is_forge = matches!(url.host_str(), Some("github.com" | "gitlab.com" | "codeberg.org"));
    path.ends_with(".git") || is_forge && path.split('/').count() == 2
}

/// The text of a source, without the credentials of its URL.
pub(crate) fn without_credentials(text: &str) -> String {
    let (prefix, address) = text.split_at(if text.starts_with("marketplace:") { "marketplace:".len() } else { 0 });
    match Url::parse(address) {
        Ok(url) if !url.scheme().ends_with("ssh") && format_url(&url) != url => format!("{prefix}{}", format_url(&url)),
        _ => text.to_owned(),
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&without_credentials(&self.text))
    }
}
