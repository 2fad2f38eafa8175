"""Tells installers where the four member packages are.

pip ignores `tool.uv.sources`, so a bare `moekit-gemm` would be looked up on PyPI, where the name is not ours.
Installs from a checkout therefore point at its folders. Wheels built with MOEKIT_RELEASE=1 outlive the checkout:
they name versions, and are installed together.
"""

import os
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


def requirement(manifest: Path) -> str:
    project = tomllib.loads(manifest.read_text())["project"]
    if os.environ.get("MOEKIT_RELEASE"):
        return f"{project['name']}~={project['version']}"
    return f"{project['name']} @ {manifest.parent.as_uri()}"


class Members(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        manifests = sorted(Path(self.root).glob("packages/*/pyproject.toml"))
        metadata["dependencies"] = [*self.config["dependencies"], *map(requirement, manifests)]
