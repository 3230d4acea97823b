# The same images as `make image`, for any of amd64, arm64 and armv7:
#
#   docker buildx build --platform linux/arm64 --tag localhost/moorlb:0.1.0 .
#   docker buildx build --target edge --tag localhost/moorlb-edge:0.1.0 .
#
# Debian 12 is chosen for its nft, 1.0.6: rules written by a newer one can crash an older one on the host.

FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
ARG TARGETARCH
# What `moorlb manifests` names as the image.
ARG MOORLB_IMAGE_REPOSITORY=localhost/moorlb
RUN case $TARGETARCH in \
        amd64) echo x86_64-unknown-linux-gnu x86_64-linux-gnu amd64 ;; \
        arm64) echo aarch64-unknown-linux-gnu aarch64-linux-gnu arm64 ;; \
        arm) echo armv7-unknown-linux-gnueabihf arm-linux-gnueabihf armhf ;; \
        *) echo "MoorLB is not built for $TARGETARCH" >&2; exit 1 ;; \
    esac >/platform \
    && read -r target _ debian </platform \
    && cross=$([ "$debian" = "$(dpkg --print-architecture)" ] || echo "crossbuild-essential-$debian") \
    && apt-get update && apt-get install -y --no-install-recommends clang $cross \
    && rustup target add "$target"
WORKDIR /source
COPY . .
RUN read -r target gnu _ </platform \
    && cargo build --locked --release --target "$target" --config "target.$target.linker='$gnu-gcc'" \
    && cp "target/$target/release/moorlb" /moorlb

FROM debian:bookworm-slim AS roots
RUN apt-get update && apt-get install -y --no-install-recommends binutils netbase nftables
COPY Cargo.toml LICENSE /source/
COPY scripts/package.sh /source/scripts/
COPY --from=build /moorlb /moorlb
RUN /source/scripts/package.sh root /roots/moorlb /moorlb nft && /source/scripts/package.sh root /roots/edge /moorlb

# The bare program, for `--output`.
FROM scratch AS binary
COPY --from=build /moorlb /

FROM scratch AS edge
COPY --from=roots /roots/edge /
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/moorlb", "edge", "--config", "/etc/confd/values.yaml"]

FROM scratch AS moorlb
COPY --from=roots /roots/moorlb /
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/moorlb"]
