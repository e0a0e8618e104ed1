"""Development scripts. Run each from the repository root, as `python -m tools.PACKAGE.NAME`."""
