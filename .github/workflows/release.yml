name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      PLATFORMS: linux/amd64,linux/arm64,linux/arm/v7
    steps:
      - uses: actions/checkout@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Name the release
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml || { echo "The tag is not Cargo.toml's version"; exit 1; }
          {
            echo "VERSION=${GITHUB_REF_NAME#v}"
            echo "MOORLB_IMAGE_REPOSITORY=ghcr.io/${GITHUB_REPOSITORY,,}"
          } >>"$GITHUB_ENV"
      - name: Build the tarballs and the chart
        run: |
          docker buildx build --platform "$PLATFORMS" --build-arg MOORLB_IMAGE_REPOSITORY --target binary --output target/bin .
          scripts/package.sh tarball target/bin/linux_amd64/moorlb target/dist amd64
          scripts/package.sh tarball target/bin/linux_arm64/moorlb target/dist arm64
          scripts/package.sh tarball target/bin/linux_arm_v7/moorlb target/dist armv7
          target/bin/linux_amd64/moorlb manifests >target/dist/moorlb.yaml
          cp -r deploy target/chart
          sed -i "s|repository: localhost/moorlb|repository: $MOORLB_IMAGE_REPOSITORY|" target/chart/values.yaml
          helm package target/chart --destination target/dist
          (cd target/dist && sha256sum -- * >../SHA256SUMS && mv ../SHA256SUMS .)
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          push=(docker buildx build --platform "$PLATFORMS" --build-arg MOORLB_IMAGE_REPOSITORY --push)
          "${push[@]}" --target moorlb --tag "$MOORLB_IMAGE_REPOSITORY:$VERSION" .
          "${push[@]}" --target edge --tag "$MOORLB_IMAGE_REPOSITORY-edge:$VERSION" .
          helm push "target/dist/moorlb-$VERSION.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
          gh release create "$GITHUB_REF_NAME" --generate-notes target/dist/*
