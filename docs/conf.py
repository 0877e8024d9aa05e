"""Sphinx settings for the manual."""

project = "xpdist"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "xpdist"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
default_role = "code"
myst_heading_anchors = 3
