"""Tells installers where the four member packages are.

pip ignores `tool.uv.sources`, so a bare `moekit-gemm` would be looked up on PyPI, where the name is not ours.
Installs from a checkout therefore point at its folders, or if pip cloned it and will delete it, at the same commit of
its origin. Wheels built with MOEKIT_RELEASE=1 name versions, and are installed together.
"""

import os
import subprocess
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.metadata.plugin.interface import MetadataHookInterface


def requirement(manifest: Path) -> str:
    project = tomllib.loads(manifest.read_text())["project"]
    if os.environ.get("MOEKIT_RELEASE"):
        return f"{project['name']}~={project['version']}"
    return f"{project['name']} @ {location(manifest.parent)}"


def location(member: Path) -> str:
    root = member.parents[1]
    is_temporary = any(name.startswith(("pip-req-build-", "pip-install-")) for name in root.parts[-2:])
    if is_temporary and (root / ".git").exists():
        origin, commit = (
            subprocess.check_output(["git", *command], cwd=root, text=True).strip()
            for command in (["config", "remote.origin.url"], ["rev-parse", "HEAD"])
        )
        if origin.startswith("ssh:") or not urlsplit(origin).username:  # a token must not end up in the metadata
            return f"git+{origin}@{commit}#subdirectory={member.relative_to(root).as_posix()}"
    return member.as_uri()


class Members(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        manifests = sorted(Path(self.root).glob("packages/*/pyproject.toml"))
        metadata["dependencies"] = [*self.config["dependencies"], *map(requirement, manifests)]
