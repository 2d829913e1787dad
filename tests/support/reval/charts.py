"""Builds chart archives and pushes them to a registry. A control plane needs `helm_settings()` to accept them."""

import hashlib
import io
import os
import tarfile

import httpx2 as httpx
import yaml

from tests.support.helm.cli import install_helm
from tests.support.waiting import DEADLINE

HELM_VERSION = os.getenv("FNPLANE_TEST_HELM", "3.19.0")
CHART_YAML = "apiVersion: v2\nname: chart\nversion: 1.0.0\n"


def helm_program():
    return install_helm(HELM_VERSION)


def helm_settings(*registries):
    """Return settings for `fnplane up` that put Helm on its PATH and let it reach these registries over plain HTTP.

    The caller must also list the registries in the `allowed_hosts` setting.
    """
    path = f"{os.environ['PATH']}{os.pathsep}{helm_program().parent}"
    return {"PATH": path, "plain_http_registries": ",".join(it.host for it in registries)}


def package_chart(files, *, root="chart/"):
    """Return a chart's .tgz archive. `files` maps paths to text or bytes, and Chart.yaml is added if it is missing."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as packed:
        for name, source in ({"Chart.yaml": CHART_YAML} | files).items():
            content = source.encode() if isinstance(source, str) else source
            entry = tarfile.TarInfo(root + name)
            entry.size = len(content)
            packed.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def chart_of(*objects):
    """Return the archive of a chart that renders exactly these objects."""
    return package_chart({"templates/objects.yaml": yaml.safe_dump_all(objects)})


def push_chart(registry, archive, name="charts/chart:1.0.0"):
    """Upload a chart's archive to a `Registry` as `helm push` would, and return its oci:// URL."""
    repository, tag = name.split(":")
    credentials = next(iter(registry.logins.items()), None)
    with httpx.Client(
        base_url=f"http://{registry.host}/v2", auth=credentials, timeout=DEADLINE, trust_env=False
    ) as http:

        def upload(content, kind):
            digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
            upload_url = httpx.URL(http.post(f"/{repository}/blobs/uploads/").raise_for_status().headers["location"])
            http.put(upload_url.copy_add_param("digest", digest), content=content).raise_for_status()
            return {"mediaType": f"application/vnd.cncf.helm.{kind}", "digest": digest, "size": len(content)}

        manifest = {
            "schemaVersion": 2,
            "config": upload(b"{}", "config.v1+json"),
            "layers": [upload(archive, "chart.content.v1.tar+gzip")],
        }
        headers = {"content-type": "application/vnd.oci.image.manifest.v1+json"}
        http.put(f"/{repository}/manifests/{tag}", json=manifest, headers=headers).raise_for_status()
    return f"oci://{registry.host}/{name}"
