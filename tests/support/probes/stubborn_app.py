"""A FastAPI app whose work goes on after its connection has closed, as that of any plain `def` route does.

A call to `/work?gate=NAME` ends once a file of that name exists. Each call is logged in the file `journal`.
"""

import json
import os
import time
from pathlib import Path

import uvicorn
from fastapi import FastAPI

app = FastAPI()
running = []


@app.get("/v2/health/ready")
async def health():
    return {}


@app.post("/work")
def work(gate: str):
    running.append(gate)
    with Path("journal").open("a") as journal:
        journal.write(json.dumps({"event": "began", "at_once": len(running)}) + "\n")
    while not Path(gate).exists():
        time.sleep(0.01)
    running.remove(gate)
    return os.getpid()


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ["PORT"]), log_level="warning", timeout_graceful_shutdown=1)
