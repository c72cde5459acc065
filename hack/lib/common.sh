# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the repository's root.

CALLER_DIRECTORY=$PWD
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
REPOSITORY=$PWD
TARGET=$(realpath -m "${CARGO_TARGET_DIR:-target}")
TOOLS=${GPU_DRA_TOOLS:-/var/cache/gpu-dra}
VERSION=$(sed -n 's/^appVersion: "\(.*\)"/\1/p' charts/gpu-dra/Chart.yaml)
export CALLER_DIRECTORY REPOSITORY TARGET TOOLS VERSION

step() { printf '==> [%dm%02ds] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Prints the calling script's opening comment.
usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$REPOSITORY/hack/${0##*/}" >&2
  exit 2
}

has() { command -v "$1" >/dev/null; }

# Installs those of the Debian packages that are missing.
need_packages() {
  local package missing=()
  has apt-get || die "there is no apt-get to install $*"
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || die "installing ${missing[*]} needs root"
  apt-get -qq update >&2 || die "cannot reach the package mirror"
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null ||
    die "cannot install ${missing[*]}"
}

# The mirror that this machine uses for Debian, or $DEBIAN_MIRROR.
debian_mirror() {
  local own
  # shellcheck disable=SC2016 # apt expands it
  own=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') || true
  [[ ${DEBIAN_MIRROR:=$own} ]] || die "this machine names no Debian mirror; set DEBIAN_MIRROR to one"
  echo "$DEBIAN_MIRROR"
}

# download_debs DIR ARCH PACKAGE/SUITE...: fetches packages without touching the machine's own lists.
download_debs() {
  local directory=$1 architecture=$2 mirror suite
  shift 2
  mirror=$(debian_mirror)
  mkdir -p "$directory"/apt/{lists/partial,none}
  for suite in $(printf '%s\n' "${@#*/}" | sort -u); do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
  done >"$directory/apt/sources.list"
  local apt=(apt-get -qq -oDir::Etc::SourceList="$directory/apt/sources.list" -oDir::Etc::SourceParts="$directory/apt/none"
    -oDir::State::Lists="$directory/apt/lists" -oDir::State::Status=/dev/null -oDir::Cache="$directory/apt"
    -oAPT::Sandbox::User=root -oAPT::Architecture="$architecture" -oAPT::Architectures="$architecture")
  (cd "$directory" && "${apt[@]}" update && "${apt[@]}" download "$@") >&2 || die "cannot download $* from $mirror"
}

# unpack_debs ROOT ARCH PACKAGE/SUITE...: a root with a merged /usr and just these packages' files.
# ROOT.packages lists their names and versions.
unpack_debs() {
  local root=$1 deb directory
  download_debs "$root.debs" "${@:2}"
  for directory in bin sbin lib lib64; do
    mkdir -p "$root/usr/$directory" && ln -sfn "usr/$directory" "$root/$directory"
  done
  for deb in "$root.debs"/*.deb; do dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$root"; done
  for deb in "$root.debs"/*.deb; do dpkg-deb --show "$deb"; done >"$root.packages"
  rm -rf "$root.debs"
}

# conda_install DIR PACKAGE...: programs from conda-forge.
conda_install() {
  local client
  client=$(command -v micromamba || command -v mamba || command -v conda) ||
    die "micromamba, mamba or conda is needed to fetch ${*:2}"
  "$client" create -y -q -p "$1" --override-channels -c conda-forge "${@:2}" >&2 || die "cannot fetch ${*:2} from conda-forge"
}

# once DIR FUNCTION: has FUNCTION fill DIR, unless an earlier run finished that.
once() {
  [[ -e $1.ready ]] && return
  rm -rf --one-file-system "$1"
  mkdir -p "$1"
  "$2" "$1"
  touch "$1.ready"
}
