"""A test function that responds with the SHA-256 of each asset (uploaded input file) that the call references."""

import hashlib
import json
import os
from pathlib import Path

from probe import Probe, Server


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class AssetProbe(Probe):
    def on_inspect(self):
        directory = self.headers["nvcf-asset-dir"]
        seen = {
            "directory": directory,
            "ids": self.headers["nvcf-function-asset-ids"],
            "files": {file.name: digest(file) for file in Path(directory).iterdir()} if directory else {},
            "body": hashlib.sha256(b"".join(self.pieces())).hexdigest(),
        }
        self.reply(json.dumps(seen).encode())


Server(("127.0.0.1", int(os.environ["PORT"])), AssetProbe).serve_forever()
