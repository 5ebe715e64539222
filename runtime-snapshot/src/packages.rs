//! The npm packages that the program carries: pinned by hash in `js/builtins.json`, and downloaded
//! once for each build directory.

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use deno_core::futures::future::try_join_all;
use deno_npmrc::NpmRegistryUrl;
use serde::Deserialize;
use sha2::{Digest, Sha512};
use sys_traits::impls::RealSys;

#[derive(Deserialize)]
pub(crate) struct Pin {
    version: String,
    integrity: String,
    /// Prefixes of the paths to embed.
    include: Vec<String>,
}

impl Pin {
    fn matches(&self, archive: &[u8]) -> bool {
        self.integrity == format!("sha512-{}", BASE64_STANDARD.encode(Sha512::digest(archive)))
    }

    async fn fetch_archive(&self, name: &str, client: &reqwest::Client, cache: &Path) -> Result<Vec<u8>> {
        let file = format!("{}-{}.tgz", name.rsplit('/').next().unwrap_or(name), self.version);
        if let Some(cached) = fs::read(cache.join(&file)).ok().filter(|cached| self.matches(cached)) {
            return Ok(cached);
        }
        let url = NpmRegistryUrl::for_npm(&RealSys).url.join(&format!("{name}/-/{file}"))?;
        let archive = client.get(url).send().await?.error_for_status()?.bytes().await?;
        ensure!(self.matches(&archive), "the download does not have the pinned hash {}", self.integrity);
        fs::write(cache.join(file), &archive)?;
        Ok(archive.into())
    }

    fn unpack(&self, name: &str, archive: &[u8]) -> Result<Vec<(String, String)>> {
        let mut files = Vec::new();
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
            let mut entry = entry?;
            let path = entry.path()?.iter().skip(1).collect::<std::path::PathBuf>().display().to_string();
            let is_module = [".js", ".mjs", ".json"].iter().any(|extension| path.ends_with(extension));
            if is_module && self.include.iter().any(|prefix| path.starts_with(prefix)) {
                let mut text = String::new();
                entry.read_to_string(&mut text)?;
                files.push((format!("npm/{name}/{path}"), text));
            }
        }
        Ok(files)
    }
}

/// Each file to embed, as its path and its text.
pub(crate) fn fetch<'a>(
    pins: impl Iterator<Item = (&'a String, &'a Pin)>,
    cache: &Path,
) -> Result<Vec<(String, String)>> {
    fs::create_dir_all(cache)?;
    let _ = deno_runtime::deno_tls::rustls::crypto::aws_lc_rs::default_provider().install_default();
    // Without system certificates the default verifier cannot be built, but the cache and plain HTTP still work.
    let client =
        reqwest::Client::builder().build().or_else(|_| reqwest::Client::builder().tls_certs_only([]).build())?;
    let downloads = pins.map(async |(name, pin)| {
        let files = pin.fetch_archive(name, &client, cache).await.and_then(|archive| pin.unpack(name, &archive));
        files.with_context(|| format!("cannot embed {name}@{}", pin.version))
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(try_join_all(downloads))?.concat())
}
