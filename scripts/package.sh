#!/usr/bin/env bash
# Packs a built moorlb. It needs no root and no container engine.
#
#   package.sh images BINARY DIR          DIR/moorlb-image.tar and DIR/moorlb-edge-image.tar
#   package.sh tarball BINARY DIR [ARCH]  DIR/moorlb-VERSION-linux-ARCH.tar.gz
#   package.sh image NAME FILE PROGRAM... an image of any programs, the first being its entrypoint
#   package.sh root DIR PROGRAM...        only the files of such an image, for the Dockerfile
#
# Images take nft and the C library from this machine, which must run Debian or Ubuntu.
set -euo pipefail
umask 022

REPOSITORY=$(realpath "$(dirname "$0")/..")
VERSION=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$REPOSITORY/Cargo.toml")
WORK=$(mktemp -d)
readonly REPOSITORY VERSION WORK
trap 'rm -rf "$WORK"' EXIT
export PATH="$PATH:/usr/sbin:/sbin"

die() { echo "package: $*" >&2; exit 1; }

# The same input gives the same bytes.
pack() { tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"; }

# As images and Go name it.
architecture() {
    case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    armv7l | armv8l) echo armv7 ;;
    *) die "no name is known for the architecture $(uname -m)" ;;
    esac
}

# Records which Debian package a file came from, with its licence and the source that its terms point to.
credit() {
    local root=$1 path package
    path=$(realpath "$2")
    package=$(dpkg-query --search "$path" "${path#/usr}" 2>/dev/null | sed -n '/^diversion/!s/: .*//p' | head -1) || true
    [[ $package ]] || return 0
    # shellcheck disable=SC2016  # dpkg-query expands these
    dpkg-query --show --showformat='${source:Package} ${source:Version}\n' "$package" >>"$root/usr/share/doc/SOURCES"
    path=/usr/share/doc/${package%:*}/copyright
    if [[ -f $path ]]; then install -Dm644 "$path" "$root$path"; fi
}

# root DIR PROGRAM...
root() {
    local root=$1 program path library
    shift
    install -Dm644 "$REPOSITORY/LICENSE" "$root/usr/share/doc/moorlb/copyright"
    : >"$root/usr/share/doc/SOURCES"
    for program in "$@"; do
        path=$(command -v "$program") || die "cannot find $program: run scripts/setup.sh"
        install -D --strip "$path" "$root/usr/bin/${program##*/}"
        credit "$root" "$path"
        # ldd fails on a static program, which needs nothing.
        for library in $(ldd "$path" 2>/dev/null | grep -o '/[^ ]*'); do
            [[ -e $root$library ]] && continue
            install -D "$library" "$root$library"
            credit "$root" "$library"
        done
    done
    sort --unique --output="$root/usr/share/doc/SOURCES" "$root/usr/share/doc/SOURCES"
    # nft looks protocols up by name.
    install -Dm644 /etc/protocols "$root/etc/protocols"
    echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
    # k3d copies the edge's file into this directory, and does not create it.
    mkdir -p "$root/etc/confd"
}

# Moves a file into the layout's blobs and prints its descriptor's fields.
blob() {
    local layout=$1 file=$2 type=$3 digest
    digest=$(sha256sum <"$file" | cut -d' ' -f1)
    printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%s' \
        "$type" "$digest" "$(stat --format=%s "$file")"
    mv "$file" "$layout/blobs/sha256/$digest"
}

blob_path() { grep -o "sha256:[0-9a-f]*" <<<"$1" | sed "s|sha256:|blobs/sha256/|"; }

# archive NAME FILE ENTRYPOINT PROGRAM...: an OCI layout that is also what `docker save` writes. ENTRYPOINT is JSON.
archive() {
    local name=$1 file=$2 entrypoint=$3 dir platform content layer config manifest
    shift 3
    dir=$(mktemp -d -p "$WORK")
    local layout=$dir/layout
    mkdir -p "$layout/blobs/sha256" "$(dirname "$file")"
    root "$dir/root" "$@"
    pack --directory="$dir/root" --file="$dir/layer" .
    content=$(sha256sum <"$dir/layer" | cut -d' ' -f1)
    gzip --no-name "-${GZIP_LEVEL:-9}" "$dir/layer"
    layer=$(blob "$layout" "$dir/layer.gz" layer.v1.tar+gzip)

    platform="\"os\":\"linux\",\"architecture\":\"$(architecture | sed 's/armv7/arm","variant":"v7/')\""
    cat >"$dir/config" <<JSON
{$platform,"config":{"Entrypoint":$entrypoint,"Env":["PATH=/usr/bin"]},
 "rootfs":{"type":"layers","diff_ids":["sha256:$content"]},"history":[{"created_by":"scripts/package.sh"}]}
JSON
    config=$(blob "$layout" "$dir/config" config.v1+json)
    cat >"$dir/manifest" <<JSON
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":{$config},"layers":[{$layer}]}
JSON
    manifest=$(blob "$layout" "$dir/manifest" manifest.v1+json)
    cat >"$layout/index.json" <<JSON
{"schemaVersion":2,"manifests":[{$manifest,"platform":{$platform},
 "annotations":{"io.containerd.image.name":"$name","org.opencontainers.image.ref.name":"${name##*:}"}}]}
JSON
    cat >"$layout/manifest.json" <<JSON
[{"Config":"$(blob_path "$config")","RepoTags":["$name"],"Layers":["$(blob_path "$layer")"]}]
JSON
    echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
    pack --directory="$layout" --file="$file" blobs index.json manifest.json oci-layout
    echo "$file: $name, $(($(stat --format=%s "$file") / 1024)) KiB"
}

image() { archive "$1" "$2" "[\"/usr/bin/${3##*/}\"]" "${@:3}"; }

images() {
    local repository=${MOORLB_IMAGE_REPOSITORY:-localhost/moorlb}
    image "$repository:$VERSION" "$2/moorlb-image.tar" "$1" nft
    archive "$repository-edge:$VERSION" "$2/moorlb-edge-image.tar" \
        '["/usr/bin/moorlb","edge","--config","/etc/confd/values.yaml"]' "$1"
}

tarball() {
    local name
    name=moorlb-$VERSION-linux-${3:-$(architecture)}
    install -D "$1" "$WORK/$name/moorlb"
    ln -s moorlb "$WORK/$name/kubectl-moorlb"
    install -m644 -t "$WORK/$name" "$REPOSITORY"/{LICENSE,docs/install.md,packaging/moorlb.{service,env}}
    mkdir -p "$2"
    pack --directory="$WORK" "$name" | gzip --no-name "-${GZIP_LEVEL:-9}" >"$2/$name.tar.gz"
    echo "$2/$name.tar.gz"
}

case ${1:-}:$# in
images:3 | tarball:[34]) "$@" ;;
image:[4-9] | root:[3-9]) "$@" ;;
*) die "usage: see the top of $0" ;;
esac
