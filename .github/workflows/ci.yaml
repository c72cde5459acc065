name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # Set this variable of the repository to the URL of a Debian mirror.
  DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          # The upgrade tests build the last release.
          fetch-depth: 0
          persist-credentials: false
      - run: hack/as-root-on-a-runner .ci/run
