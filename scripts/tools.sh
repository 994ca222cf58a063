# shellcheck shell=bash
# Sourced by the other scripts: installs programs from conda-forge, outside the checkout.

# PostgreSQL will not run as root, so root's tools go where another user can read them.
if [ "$(id -u)" = 0 ]; then
    tools=/var/cache/walden-tools
else
    tools=${XDG_CACHE_HOME:-$HOME/.cache}/walden-tools
fi

have() { command -v "$1" >/dev/null 2>&1; }

conda_program() {
    local program
    for program in micromamba mamba conda; do
        if have "$program"; then
            echo "$program"
            return
        fi
    done
    return 1
}

apt_install() {
    have apt-get || return 1
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    ${as_root[@]+"${as_root[@]}"} sh -c 'apt-get update -q && apt-get install -y -q "$@"' sh "$@" >&2
}

# Puts some packages on PATH, installing them the first time. Each list gets a folder of its own.
use_packages() {
    local prefix
    prefix=$tools/$(echo "$*" | cksum | cut -d' ' -f1)
    if [ ! -e "$prefix/.complete" ]; then
        if ! conda_program >/dev/null && ! { have brew && brew install micromamba >&2; } && ! apt_install micromamba; then
            echo "This needs micromamba or conda to install: $*" >&2
            return 1
        fi
        echo "Installing $* into $prefix" >&2
        rm -rf "$prefix"
        (umask 022 && mkdir -p "$tools" &&
            "$(conda_program)" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@" >&2) ||
            return 1
        touch "$prefix/.complete"
    fi
    PATH=$prefix/bin:$PATH
}

use_servers() {
    use_packages postgresql=18 pgvector minio-server duckdb-cli openssl
}
