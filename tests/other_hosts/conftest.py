"""These tests run in the environment that `make test-hosts` builds, which has no MMDetection."""

from importlib.util import find_spec

if not find_spec('detectron2'):
    collect_ignore_glob = ['test_*.py']
