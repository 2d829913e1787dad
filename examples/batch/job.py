"""A batch task: it fits a line to noisy points, and saves a checkpoint after each of four epochs."""

import json
import os
import random
import time
from datetime import UTC, datetime
from pathlib import Path

RESULTS = Path(os.environ["NVCT_RESULTS_DIR"])
PROGRESS = Path(os.environ["NVCT_PROGRESS_FILE_PATH"])
EPOCHS = 4


def report(percent: int, name: str, **metadata: float) -> None:
    """Report this task's progress to fnplane, by writing a JSON file that fnplane watches.

    `name` is the directory that holds the task's newest output files.
    """
    now = datetime.now(UTC).isoformat()
    temporary = PROGRESS.with_suffix(".draft")
    temporary.write_text(
        json.dumps({"percentComplete": percent, "name": name, "metadata": metadata, "lastUpdatedAt": now})
    )
    temporary.replace(PROGRESS)  # Rename, so that fnplane never reads a half-written file.


def main() -> None:
    points = [(x, 3 * x + 1 + random.gauss(0, 0.1)) for x in (random.uniform(-1, 1) for _ in range(1000))]
    slope = offset = 0.0
    for epoch in range(1, EPOCHS + 1):
        until = time.monotonic() + float(os.getenv("EPOCH_SECONDS", "1"))
        while time.monotonic() < until:
            errors = [(slope * x + offset - y, x) for x, y in points]
            slope -= sum(error * x for error, x in errors) / len(points)
            offset -= sum(error for error, _ in errors) / len(points)
        loss = sum((slope * x + offset - y) ** 2 for x, y in points) / len(points)
        print(f"epoch {epoch}: loss {loss:.4f}", flush=True)
        checkpoint = RESULTS / f"epoch-{epoch}"
        checkpoint.mkdir()
        (checkpoint / "weights.json").write_text(json.dumps({"slope": slope, "offset": offset}))
        report(100 * epoch // EPOCHS, checkpoint.name, loss=loss)


if __name__ == "__main__":
    main()
