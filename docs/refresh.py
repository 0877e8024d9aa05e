"""Rewrites the table in measures.md from the registry."""

import re
from pathlib import Path

import xpdist as xd

page = Path(__file__).with_name("measures.md")
table = f"<!-- measures -->\n{xd.measures()!r}\n<!-- /measures -->"
text = re.sub(r"(?s)<!-- measures -->.*<!-- /measures -->", lambda _: table, page.read_text("utf-8"))
page.write_text(text, "utf-8")
