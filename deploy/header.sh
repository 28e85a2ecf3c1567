#!/bin/sh
# The Phacobox offline installer: this script, a tar archive, and a 384-byte signature.
# Run it as root.
set -eu
fail() { echo "$0: $1" >&2; exit 2; }
[ "$(id -u)" = 0 ] || fail "run this as root"
[ "$(uname -m)" = @ARCH@ ] || fail "this installer is for @ARCH@, and this machine is $(uname -m)"
read_archive() { tail -n +@FIRST_LINE@ "$0" | head -c -384; }
[ "$(read_archive | sha256sum)" = "@SHA256@  -" ] || fail "the file is damaged; copy it again"
[ ! -f /opt/phacobox/update.pub ] || /usr/local/bin/phacobox-upgrade --verify-only "$0"
directory=$(mktemp -d /var/tmp/phacobox.XXXXXX)
trap 'rm -rf "$directory"' EXIT
read_archive | tar -x --no-same-owner -C "$directory"
bash "$directory/install" "$@"
exit
