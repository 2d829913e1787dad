"""Builds container images from this machine's files, with no engine and no download."""

import hashlib
import inspect
import io
import json
import platform
import re
import subprocess
import tarfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tests.support.servers.programs import install_debian_packages, install_once, require_program

PATH = "/usr/local/bin:/usr/bin:/bin"

_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


class LayerWriter(tarfile.TarFile):
    """A tar archive that is being filled as an image layer."""

    def __init__(self, file):
        super().__init__(fileobj=file, mode="w")
        self._copied = set()

    def entry(self, path, content=None, **fields):
        entry = tarfile.TarInfo(path.lstrip("/"))
        for name, value in ({"mode": 0o755} | fields).items():
            setattr(entry, name, value)
        self.addfile(entry, content)

    def write(self, path, text):
        self.entry(path, io.BytesIO(text.encode()), size=len(text.encode()))

    def copy(self, source, path, without=()):
        """Copy a file or a directory tree into the layer, skipping entries whose name is in `without`."""
        if str(path) not in self._copied:
            self._copied.add(str(path))
            self.add(Path(source).resolve(), str(path), filter=lambda it: None if Path(it.name).name in without else it)

    def program(self, source, path):
        """Copy an executable and the shared libraries that it needs."""
        self.copy(source, path)
        self.libraries_of(source)

    def libraries_of(self, *programs):
        for library in re.findall(r"(/\S+) \(0x", command_output("ldd", *programs)):
            if library.startswith(("/lib", "/usr/lib")) and ".." not in library:
                self.copy(library, library)

    def base(self, user="nobody", home="/nonexistent"):
        """Add a minimal Linux system to this image layer: BusyBox's shell and tools, and two users.

        The users are root and `user`, who has the id 999 and owns the directory `home`.
        """
        install_debian_packages({"busybox": "busybox-static"})
        self.entry("/tmp", type=tarfile.DIRTYPE, mode=0o1777)
        self.entry("/root", type=tarfile.DIRTYPE, mode=0o700)
        self.entry(home, type=tarfile.DIRTYPE, uid=999, gid=999)
        self.write("/etc/passwd", f"root:x:0:0::/root:/bin/sh\n{user}:x:999:999::{home}:/bin/sh\n")
        self.write("/etc/group", f"root:x:0:\n{user}:x:999:\n")
        self.program(require_program("busybox"), "/bin/busybox")
        for applet in sorted(set(command_output(require_program("busybox"), "--list").split()) - {"busybox"}):
            self.entry(f"/bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")


@dataclass(frozen=True)
class ImageBlob:
    digest: str
    content: bytes | Path

    @classmethod
    def of(cls, content):
        return cls(f"sha256:{hashlib.sha256(content).hexdigest()}", content)

    @property
    def size(self):
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)

    def open(self):
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)


def layer(fill):
    """Build a small layer in memory. `fill` receives a `LayerWriter` and adds the files."""
    with LayerWriter(content := io.BytesIO()) as files:
        fill(files)
    return ImageBlob.of(content.getvalue())


def cached_layer(name, fill, key=""):
    """Return a large image layer from the cache on disk, first building it with `fill` if necessary.

    The layer is rebuilt only when `key` changes, or the source code of `fill` or of `LayerWriter` does.
    """

    def make(home):
        with (home / "layer.tar").open("w+b") as file:
            with LayerWriter(file) as files:
                fill(files)
            file.seek(0)
            (home / "digest").write_text(f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")

    recipe = key + inspect.getsource(fill) + inspect.getsource(LayerWriter)
    home = install_once(f"layer-{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}", make)
    return ImageBlob((home / "digest").read_text(), home / "layer.tar")


@dataclass(frozen=True)
class ContainerImage:
    layers: list[ImageBlob]
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    user: str = ""
    environment: dict[str, str] = field(default_factory=dict)

    @cached_property
    def config(self):
        variables = [f"{name}={value}" for name, value in ({"PATH": PATH} | self.environment).items()]
        config = {
            "architecture": _ARCHITECTURE,
            "os": "linux",
            "config": {"Entrypoint": self.entrypoint, "Cmd": self.command, "User": self.user, "Env": variables},
            "rootfs": {"type": "layers", "diff_ids": [each.digest for each in self.layers]},
        }
        return ImageBlob.of(json.dumps(config).encode())

    def save(self, path, *names):
        """Write the image as an archive for `docker load` or `ctr images import`. Each name must include a tag."""
        members = {blob.digest.replace(":", "/"): blob for blob in (self.config, *self.layers)}
        config, *layers = members
        with Path(path).open("wb") as file, LayerWriter(file) as archive:
            archive.write("manifest.json", json.dumps([{"Config": config, "RepoTags": names, "Layers": layers}]))
            for name, blob in members.items():
                with blob.open() as content:
                    archive.entry(name, content, size=blob.size)
        return path


def command_output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout
