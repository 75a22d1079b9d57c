# shellcheck shell=bash
# Helpers shared by the repository's scripts.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export REPO PATH=$PATH:/usr/sbin:/sbin

step() { printf '\n==> [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2; }
die() {
  echo "error: $*" >&2
  exit 1
}

# await SECONDS WHAT COMMAND... repeats COMMAND until it succeeds, and leaves its output in AWAITED.
await() {
  local deadline=$((SECONDS + $1)) what=$2
  until AWAITED=$("${@:3}" 2>&1); do
    ((SECONDS < deadline)) || die "gave up waiting for $what${AWAITED:+: $AWAITED}"
    sleep 0.3
  done
}

# need FILE_OR_COMMAND:PACKAGE... installs the Debian packages of whatever is missing.
need() {
  local pair missing=() sudo=()
  for pair; do
    [[ ${pair%%:*} == /* && -e ${pair%%:*} ]] || command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  ((${#missing[@]})) || return 0
  command -v apt-get >/dev/null || die "install these and try again: ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  step "Installing ${missing[*]}"
  # An unrelated broken source fails the update; the install reports what matters.
  "${sudo[@]}" apt-get update -qq || true
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# on_exit FUNCTION runs FUNCTION once however the script ends, deaf to a second Ctrl-C.
on_exit() {
  # shellcheck disable=SC2064 # The name is meant to expand now.
  trap "trap '' INT TERM HUP; $1" EXIT
  trap 'exit 130' INT
  trap 'exit 143' TERM HUP
}
