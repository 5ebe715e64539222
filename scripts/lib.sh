# shellcheck shell=bash
# What the other scripts share. Each sources this first, and then runs in the checkout's root.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# One target directory for every checkout, since a cold build takes long.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/plugcell/target}

say() { printf '%s\n' "$*" >&2; }
has() { command -v "$1" >/dev/null; }

install_packages() {
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  has apt-get || { say "Please install your system's equivalent of: $*"; exit 1; }
  say "Installing $*"
  $sudo apt-get update -qq >&2
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >&2
}

# Takes PROGRAM or PROGRAM=PACKAGE, and installs the packages of those that are missing.
need() {
  local missing=() each
  for each; do has "${each%%=*}" || missing+=("${each##*=}"); done
  [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
}

# Exits unless npm and at least this major version of Node.js are on PATH. Distributions package older versions.
require_node() {
  local version=none
  if has node && has npm; then
    version=$(node --version)
    [[ $version =~ ^v([0-9]+) ]] && ((BASH_REMATCH[1] >= $1)) && return
  fi
  say "Node.js $1 or later is required, with npm (found: $version). Install it from https://nodejs.org/."
  exit 1
}

# Installs a directory's npm packages, unless they are newer than its lock file.
npm_install() {
  [ "$1/node_modules/.package-lock.json" -nt "$1/package-lock.json" ] || (cd "$1" && npm ci --no-audit --no-fund >&2)
}
