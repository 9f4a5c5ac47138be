#!/usr/bin/env bash
# Installs the named Debian packages that are missing. Without apt it only says what is needed.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "note: this step needs the equivalents of Debian's $*" >&2
  exit 0
fi

# Make may run targets side by side, and apt fails if another apt is running, so take a lock.
exec 9<"$0"
flock 9

missing=()
for package in "$@"; do
  if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
    missing+=("$package")
  fi
done
((${#missing[@]} > 0)) || exit 0

as_root=()
((EUID == 0)) || as_root=(sudo)
echo "Installing ${missing[*]}" >&2
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "${missing[@]}" >/dev/null
