"""Prints what the control plane's image needs: the project's libraries, without torch."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path(sys.argv[1]).read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["cluster"]:
    if not requirement.startswith("torch"):
        print(requirement)
