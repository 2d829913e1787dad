"""Runs a real image registry over plain HTTP, in the network namespace of the thread that starts it."""

import json
import socket

import httpx2 as httpx

from tests.support.containers.images import command_output
from tests.support.servers.process import ServerProcess
from tests.support.servers.programs import install_debian_packages
from tests.support.waiting import DEADLINE

_OCI = "application/vnd.oci.image"


class Registry(ServerProcess):
    """A Docker registry. `logins` maps user names to passwords, and without any the registry is public.

    The constructor installs the program and sets `host`, which includes the port. `start()` or a `with` block starts
    the registry, which must be running before `push()`.
    """

    def __init__(self, address="127.0.0.1", port=None, logins=None):
        install_debian_packages({"docker-registry": "docker-registry", "htpasswd": "apache2-utils"})
        super().__init__()
        self.address, self.port, self.logins = address, port or self.port, logins or {}
        self.host = f"{self.address}:{self.port}"
        self.digests = {}
        """The manifest digest of each image reference that `push` has returned."""

    def push(self, image, name):
        """Upload an image as `name`, which is `repository:tag`, and return the full reference to pull it by."""
        repository, tag = name.split(":")
        credentials = next(iter(self.logins.items()), None)
        with httpx.Client(
            base_url=f"http://{self.host}/v2", auth=credentials, timeout=DEADLINE, trust_env=False
        ) as http:
            for blob in (image.config, *image.layers):
                upload = httpx.URL(http.post(f"/{repository}/blobs/uploads/").raise_for_status().headers["location"])
                with blob.open() as content:
                    http.put(upload.copy_add_param("digest", blob.digest), content=content).raise_for_status()
            manifest = {
                "schemaVersion": 2,
                "mediaType": f"{_OCI}.manifest.v1+json",
                "config": _descriptor(image.config, "config.v1+json"),
                "layers": [_descriptor(layer, "layer.v1.tar") for layer in image.layers],
            }
            headers = {"content-type": manifest["mediaType"]}
            stored = http.put(f"/{repository}/manifests/{tag}", json=manifest, headers=headers).raise_for_status()
        self.digests[f"{self.host}/{name}"] = stored.headers["docker-content-digest"]
        return f"{self.host}/{name}"

    def push_for_platforms(self, image, name):
        """Upload an image as `push` does, but make the tag name a manifest list that holds it."""
        reference, (repository, tag) = self.push(image, name), name.split(":")
        credentials, manifest_type = next(iter(self.logins.items()), None), f"{_OCI}.manifest.v1+json"
        url, options = f"http://{self.host}/v2/{repository}/manifests/{tag}", {"auth": credentials, "trust_env": False}
        size = len(httpx.get(url, headers={"accept": manifest_type}, timeout=DEADLINE, **options).content)
        with image.config.open() as config:
            platform = {"os": "linux", "architecture": json.load(config)["architecture"]}
        entry = {"mediaType": manifest_type, "digest": self.digests[reference], "size": size, "platform": platform}
        index = {"schemaVersion": 2, "mediaType": f"{_OCI}.index.v1+json", "manifests": [entry]}
        stored = httpx.put(url, json=index, headers={"content-type": index["mediaType"]}, timeout=DEADLINE, **options)
        self.digests[reference] = stored.raise_for_status().headers["docker-content-digest"]
        return reference

    def _command(self):
        storage = {"filesystem": {"rootdirectory": str(self.directory / "images")}}
        settings = {"version": 0.1, "storage": storage, "http": {"addr": self.host}}
        if self.logins:
            passwords = self.directory / "passwords"
            passwords.write_text(
                "".join(command_output("htpasswd", "-nbB", *credentials) for credentials in self.logins.items())
            )
            settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(passwords)}}
        (self.directory / "settings.yaml").write_text(json.dumps(settings))
        return ["docker-registry", "serve", "settings.yaml"]

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.address, self.port)) == 0


def _descriptor(blob, kind):
    return {"mediaType": f"{_OCI}.{kind}", "digest": blob.digest, "size": blob.size}
