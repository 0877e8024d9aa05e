"""The files of `xd.save` and `xd.load`. docs/file-format.md describes them, and binds every later release."""
