"""Writes the generated files. Run it in the repository's root."""

from pathlib import Path

from fedfare_operator.generate import generated_files

for name, text in generated_files().items():
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
