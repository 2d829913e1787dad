"""Runs each template of `fnplane init`, with the commands that `init` prints."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from fnplane.client import Client
from tests.support.llms import openai_client
from tests.support.manual import Terminal, delete_function
from tests.support.servers.package_index import PackageIndex
from tests.support.waiting import until

NAME = "my-model"
FOLDER = "my model"

FAKE_VLLM = """\
import http.server, json, os, sys

def main():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            body = json.dumps({"path": self.path, "arguments": sys.argv[1:], "variables": dict(os.environ)}).encode()
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    host, port = (sys.argv[sys.argv.index(option) + 1] for option in ("--host", "--port"))
    http.server.ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
"""


@pytest.fixture
def api(plane):
    with Client(plane.url, plane.token) as api:
        yield api
        delete_function(api, NAME)
        for task in api.tasks():
            if task.name == NAME:
                api.delete_task(task)


@pytest.fixture
def terminal(embedded, api, tmp_path):
    return Terminal(tmp_path / "home", data_dir=embedded.data_dir)


def init(terminal, template):
    """Write a template into `FOLDER`, and return the next steps as a script."""
    return terminal.run(f"fnplane init '{FOLDER}' --template {template}").partition("Next:\n")[2]


def last_json(printed):
    return json.loads(printed.splitlines()[-1])


@pytest.mark.slow
def test_the_default_template_greets_and_installs_nothing(terminal):
    printed = terminal.run(init(terminal, "default"))
    assert last_json(printed) == {"greeting": "Hello, world!"}
    assert "Resolving" not in printed


@pytest.mark.real
def test_the_fastapi_template_counts_words(terminal):
    assert last_json(terminal.run(init(terminal, "fastapi"))) == {"words": 5}


@pytest.mark.real
def test_the_litserve_template_fills_batches_and_refuses_a_bad_call_alone(terminal, plane, api):
    assert last_json(terminal.run(init(terminal, "litserve"))) == {"words": 5, "batch_size": 1}
    path = f"/v2/nvcf/pexec/functions/{api.function(NAME).id}"
    bodies = [{"text": "word " * count} for count in range(15)]

    def largest_batch():
        bad, *good = threads.map(lambda body: plane.http.post(path, json=body), [{"text": None}, *bodies])
        assert (bad.status_code, [it.json()["words"] for it in good]) == (422, list(range(15)))
        return max(it.json()["batch_size"] for it in good)

    with ThreadPoolExecutor(16) as threads:
        until(lambda: largest_batch() == 8)  # On a busy machine, the calls may arrive too far apart.


@pytest.mark.slow
def test_the_task_template_reports_progress_and_saves_a_result(terminal, api):
    printed = terminal.run(init(terminal, "task"))

    assert "Step 10 of 10" in printed
    assert (api.task(NAME).status, api.task(NAME).raw["percentComplete"]) == ("COMPLETED", 100)
    with zipfile.ZipFile(*(terminal.home / FOLDER).glob("*-estimate.zip")) as result:
        assert json.loads(result.read("pi.json"))["pi"] == pytest.approx(3.14, abs=0.02)


@pytest.mark.real
def test_the_requirements_of_the_vllm_template_resolve(terminal):
    init(terminal, "vllm")
    assert "Resolving requirements.txt" in terminal.run("fnplane deploy --dry-run", FOLDER)


@pytest.mark.slow
def test_the_vllm_template_gives_vllm_its_address_gpu_and_token(terminal, plane, api):
    """vLLM needs a GPU, so a small package of the same name stands in for it."""
    steps = init(terminal, "vllm")
    description, requirements = (terminal.home / FOLDER / name for name in ("fnplane.yaml", "requirements.txt"))
    description.write_text(description.read_text().replace("# secrets:", "secrets:"))
    version = requirements.read_text().strip().removeprefix("vllm==")
    with PackageIndex() as index:
        index.add_wheel("vllm", version, files={"vllm.py": FAKE_VLLM}, scripts={"vllm": "vllm:main"})
        seen = last_json(terminal.run(f"export HF_TOKEN=hf_s3cret UV_DEFAULT_INDEX={index.url}\n{steps}"))

    variables = seen["variables"]
    assert seen["path"] == "/v1/chat/completions"
    assert seen["arguments"][:4] == ["serve", "Qwen/Qwen2.5-1.5B-Instruct", "--served-model-name", "chat"]
    assert seen["arguments"][-4:] == ["--host", "127.0.0.1", "--port", variables["PORT"]]
    assert (variables["HF_TOKEN"], variables["VLLM_NO_USAGE_STATS"]) == ("hf_s3cret", "1")
    assert variables["CUDA_VISIBLE_DEVICES"]
    with openai_client(plane) as client:
        assert f"{api.function(NAME).id}/chat" in [model.id for model in client.models.list()]
