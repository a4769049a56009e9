#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages of the named groups, and leaves apt alone if none is
# missing. With --check, it only says what is missing.
set -euo pipefail

only_checks=false
if [[ ${1:-} == --check ]]; then
    only_checks=true
    shift
fi

compile="build-essential pkg-config
         libcurl4-openssl-dev libgrpc-dev libjansson-dev libpcre2-dev libprotobuf-c-dev
         libprotobuf-dev libssl-dev libsystemd-dev libutf8proc-dev libxxhash-dev
         libyaml-dev protobuf-c-compiler protobuf-compiler zlib1g-dev"
declare -A groups=(
    [compile]=$compile # pip brings its own CMake and Ninja
    [build]="$compile ca-certificates cmake ninja-build"
    [suites]="check"
    # For wrong clocks, partitions, and full or slow disks.
    [cluster]="faketime iproute2 mount strace util-linux"
    [fuzz]="clang libclang-rt-dev llvm" # the last for stack traces
    [package]="dpkg-dev file"
    [clean-root]="debootstrap git iproute2"
    [measure]="time"
    [deployment]="curl jq man-db openssl systemd systemd-container zsh"
    [python]="python3-venv"
    [bench]="python3-dev" # for torch.compile
    # Releases of clang-format disagree; 19 is in Debian 12 and 13 and Ubuntu 24.04's updates.
    [lint]="clang-format-19 clang-tidy-19 shellcheck"
)

is_installed() {
    dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
}

missing=()
for group in "$@"; do
    for package in ${groups[$group]:?is not a group of packages}; do
        is_installed "$package" || missing+=("$package")
    done
done
((${#missing[@]} > 0)) || exit 0

if ! command -v apt-get >/dev/null; then
    echo "This system has no apt, so it needs its own equivalents of: ${missing[*]}" >&2
    exit 0
fi

if $only_checks || { ((EUID != 0)) && ! command -v sudo >/dev/null; }; then
    echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
fi

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300)
((EUID == 0)) || apt=(sudo "${apt[@]}")

echo "Installing ${missing[*]}" >&2
# One broken source fails the update, though the others may well have all that is needed.
"${apt[@]}" update -qq || true
"${apt[@]}" install -qq --no-install-recommends "${missing[@]}"
