"""Builds the wheel as one package, so that it claims no import name but `diversevit`.

In a clone the code imports `data` and `extras.…`. Installed, these are `diversevit.data` and
`diversevit.extras.…`, so a user's own folders of those names are left alone.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RENAMES = {
    r"^import data$": "from diversevit import data",
    r"^from data import": "from diversevit.data import",
    r"(?<![\w.])extras\.(?=experiment|exercises)": "diversevit.extras.",
}


class OnePackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # then the clone itself is on the path
            return
        root, package = Path(self.root), Path(self.scratch.name)
        files = [root / "diversevit.py", root / "data.py", root / "extras/__init__.py"]
        for folder in ("experiment", "exercises"):
            files += (root / "extras" / folder).glob("*.py")
        for file in files:
            if file.name.startswith("test_"):
                continue
            text = file.read_text(encoding="utf-8")
            for in_clone, installed in RENAMES.items():
                text = re.sub(in_clone, installed, text, flags=re.MULTILINE)
            copy = package / ("__init__.py" if file == files[0] else file.relative_to(root))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, encoding="utf-8")
        (package / "py.typed").touch()
        build_data["force_include"][str(package)] = "diversevit"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
