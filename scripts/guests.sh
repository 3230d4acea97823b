#!/usr/bin/env bash
# Fetches and unpacks what the lab's QEMU guests run. It installs nothing, and leaves the machine's apt set-up alone.
#
#   guests.sh kernel SERIES ARCH DIR   DIR/{vmlinuz,initrd,release} of Debian's 5.10, 6.1, 6.12 or newest kernel
#   guests.sh root ARCH DIR            Debian 12's programs for a guest or an image of another architecture
set -euo pipefail

readonly ARCHIVE=http://deb.debian.org
readonly KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg
# In the initramfs, with all that they depend on. The kernel loads them from there on demand.
readonly MODULES='/net/(netfilter|ipv[46]/netfilter|8021q|sctp|9p)/|/(bonding|br_netfilter|cls_bpf|sch_ingress|9p|'\
'virtio_pci|virtio_net|virtio-rng|e1000|veth|dummy|vxlan|wireguard|(inet|tcp|udp)_diag|crc32c.*|hmac|md5|sha1.*)\.ko'
readonly ROOT_PACKAGES=(coreutils dash iproute2 netbase nftables)

WORK=$(mktemp -d)
readonly WORK
trap 'rm -rf "$WORK"' EXIT
export PATH="$PATH:/usr/sbin:/sbin"

die() { echo "guests: $*" >&2; exit 1; }

# use_suites ARCH SUITE...: from here on, apt knows these suites and takes no package to be installed.
use_suites() {
    local arch=$1 suite archive
    shift
    mkdir -p "$WORK"/{lists,cache/archives}/partial "$WORK/none"
    : >"$WORK/status"
    for suite in "$@"; do
        if [[ $suite == *-security ]]; then archive=debian-security; else archive=debian; fi
        echo "deb [signed-by=$KEYRING] $ARCHIVE/$archive $suite main"
    done >"$WORK/sources.list"
    APT=(-o "Dir::Etc::sourcelist=$WORK/sources.list" -o "Dir::Etc::sourceparts=$WORK/none"
        -o "Dir::Etc::preferencesparts=$WORK/none" -o "Dir::State::lists=$WORK/lists"
        -o "Dir::State::status=$WORK/status" -o "Dir::Cache=$WORK/cache" -o "APT::Architecture=$arch"
        -o "APT::Architectures=$arch" -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)")
    apt-get "${APT[@]}" -qq update --error-on=any
}

# The packages that hold the files of a metapackage's kernel.
kernel_packages() {
    apt-cache "${APT[@]}" depends --recurse --important "$1" |
        grep -E '^linux-(image|base|binary|modules)-[0-9]' | grep -v -- -unsigned
}

kernel() {
    local series=$1 arch=$2 dir=$3 metapackage=linux-image-$2 packages deb release
    case $series in
    5.10) use_suites "$arch" bullseye bullseye-security ;;
    6.1) use_suites "$arch" bookworm bookworm-security ;;
    6.12) use_suites "$arch" bookworm bookworm-security && metapackage=linux-image-6.12-$arch ;;
    newest) use_suites "$arch" trixie trixie-backports && APT+=(-o APT::Default-Release=trixie-backports) ;;
    *) die "no kernel is known by the name $series" ;;
    esac
    mapfile -t packages < <(kernel_packages "$metapackage")
    ((${#packages[@]})) || die "Debian has no package $metapackage"
    (cd "$WORK" && apt-get "${APT[@]}" -qq download "${packages[@]}" busybox-static)

    local files=$WORK/files initrd=$WORK/initrd
    mkdir -p "$files/usr/lib" "$initrd"/{bin,sbin,dev,proc,sys,lab} "$dir"
    ln -s usr/lib "$files/lib"
    for deb in "$WORK"/*.deb; do dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$files"; done
    release=$(ls "$files/lib/modules")
    copy_modules "$files" "$initrd" "$release"
    find "$files" -type f -name busybox -path '*bin/*' -exec cp {} "$initrd/bin/" \;
    cat >"$initrd/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
ln -s /bin/busybox /sbin/modprobe
mount -t proc proc /proc
modprobe -qa virtio_pci virtio-rng 9pnet_virtio 9p
mount -t 9p -o trans=virtio,version=9p2000.L,msize=262144 lab /lab
exec sh /lab/guest.sh boot
INIT
    chmod +x "$initrd/init"
    (cd "$initrd" && find . | cpio --quiet --create --format=newc --owner=0:0) >"$dir/initrd"
    cp "$(find "$files" -type f -name 'vmlinuz*' -print -quit)" "$dir/vmlinuz"
    echo "$release" >"$dir/release"
    cp "$0" "$dir/made-by"
}

copy_modules() {
    local files=$1 initrd=$2 release=$3
    local from=$files/lib/modules/$release to=$initrd/lib/modules/$release
    mkdir -p "$to"
    # Only a part of the tree is indexed, because reading every driver takes a minute.
    find "$from/kernel/drivers" -mindepth 1 -maxdepth 1 ! -name net ! -name virtio ! -name char -exec rm -r {} +
    rm -rf "$from"/kernel/{sound,drivers/net/wireless}
    find "$from/kernel/drivers/net/ethernet" -type f ! -name 'e1000.ko*' -delete
    depmod --basedir "$files" "$release"
    grep -E "^[^:]*($MODULES)" "$from/modules.dep" | tr -s ': ' '\n' | sort -u |
        (cd "$from" && xargs cp --parents --target-directory="$to" modules.{order,builtin}*)
    find "$to" -name '*.ko.xz' -exec xz --decompress {} +
    depmod --basedir "$initrd" "$release"
}

root() {
    local arch=$1 dir=$2 deb name
    use_suites "$arch" bookworm bookworm-security
    apt-get "${APT[@]}" -qq install --download-only --no-install-recommends "${ROOT_PACKAGES[@]}"
    mkdir -p "$dir"/{dev,proc,run,sys,var/lib/dpkg/info}
    for deb in "$WORK"/cache/archives/*.deb; do
        # Enough of dpkg's records for package.sh to tell where each file came from.
        name=$(dpkg-deb --field "$deb" Package)
        dpkg-deb --vextract "$deb" "$dir" | sed 's|^\.||; s|/$||; /^$/d' >"$dir/var/lib/dpkg/info/$name.list"
        dpkg-deb --field "$deb" Package Source Version Architecture Maintainer Description
        printf 'Status: install ok installed\n\n'
    done >"$dir/var/lib/dpkg/status"
}

case ${1:-}:$# in
kernel:4 | root:3) "$@" ;;
*) die "usage: see the top of $0" ;;
esac
