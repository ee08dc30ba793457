name: Release

on:
  push:
    tags: ["*-v[0-9]+.[0-9]+.[0-9]+"]

permissions: {}

jobs:
  build:
    name: Verify, test and build
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    env:
      # The CPU build of torch, in place of several GB of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    outputs:
      package: ${{ steps.tag.outputs.package }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Verify the tag against the version and the changelog
        id: tag
        run: |
          tools/run release notes "$GITHUB_REF_NAME" > notes.md
          echo "package=${GITHUB_REF_NAME%-v*}" >> "$GITHUB_OUTPUT"
      - run: tools/run alone "${GITHUB_REF_NAME%-v*}"
      - run: tools/run release check "${GITHUB_REF_NAME%-v*}"
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: dist/${{ steps.tag.outputs.package }}/
          if-no-files-found: error
      - uses: actions/upload-artifact@v5
        with:
          name: notes
          path: notes.md
          if-no-files-found: error

  # This job can publish, so it checks out nothing and runs none of the project's code.
  publish:
    name: Publish
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 10
    environment: pypi-${{ needs.build.outputs.package }}
    permissions:
      id-token: write # trusted publishing
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1

  announce:
    name: Create the GitHub release
    needs: publish
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write # to create the release
    steps:
      # With no name, each artifact lands in a folder of its own name.
      - uses: actions/download-artifact@v6
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --title "$GITHUB_REF_NAME" --notes-file notes/notes.md
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
