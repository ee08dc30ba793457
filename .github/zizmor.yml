rules:
  unpinned-uses:
    config:
      # Version tags, which Dependabot keeps current. Pin a hash only after verifying it.
      policies:
        actions/*: ref-pin
        mamba-org/setup-micromamba: ref-pin
        pypa/gh-action-pypi-publish: ref-pin
