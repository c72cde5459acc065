name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

env:
  # Set this variable of the repository to the URL of a Debian mirror.
  DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build
        run: >-
          hack/as-root-on-a-runner hack/release --tag "$GITHUB_REF_NAME" --image "ghcr.io/${GITHUB_REPOSITORY,,}"
          --downloads "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME" "$RUNNER_TEMP/dist"
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          skopeo login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          for suffix in "" -sim; do
            skopeo copy --all "oci-archive:$RUNNER_TEMP/dist/gpu-dra$suffix-${GITHUB_REF_NAME#v}.oci.tar" \
              "docker://ghcr.io/${GITHUB_REPOSITORY,,}$suffix:${GITHUB_REF_NAME#v}"
          done
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md "$RUNNER_TEMP"/dist/*
