"""Tests that a command which names something left out is refused, and that ordinary commands are not."""

import os
import re
import shlex

import pytest

from fnplane.bundling.folder import Folder
from fnplane.client import Invalid

FILES = (
    "main.py src/app.py fnplane.yaml .env out.log .venv/pyvenv.cfg .venv/bin/python .venv/bin/activate env/pyvenv.cfg "
    "weights/model.pt outputs/old build/old .cache/a .aws/credentials ../shared/tool.py"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("command") / "project"
    for path in FILES.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    os.mkfifo(root / "app.sock")
    return Folder.scan(root, ignore=["weights/", "outputs", "build"], skip=[root / "fnplane.yaml"])


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (".venv/bin/python main.py", "Write `python` in its place, and list its packages in requirements.txt."),
        ("./.venv/bin/uvicorn main:app", "Write `uvicorn` in its place"),
        ("env A=1 env/bin/python3.12 main.py", "Write `python` in its place"),
        ("venv/bin/python main.py", "Write `python` in its place"),
        ("'.venv\\Scripts\\python.exe' main.py", "Write `python` in its place"),
        ("ROOT/.venv/bin/python main.py", "Write `python` in its place"),
        ("sh -c 'source .venv/bin/activate && python main.py'", "Remove that part of the command"),
        ("/bin/bash -lc 'cd src;../.venv/bin/python app.py'", "Write `python` in its place"),
        ("sh -c 'PATH=.venv/bin:$PATH python main.py'", "Remove that part of the command"),
        ("sh -c 'echo hello\n$PWD/.venv/bin/python main.py'", "Write `python` in its place"),
        ("uvicorn main:app --env-file .env", "`env` or `secrets`"),
        ("uvicorn main:app --env-file=.env", "`env` or `secrets`"),
        ("uvicorn main:app --env-file .env.absent", "`env` or `secrets`"),
        ("sh -c 'export $(cat .env) && python main.py'", "`env` or `secrets`"),
        ("python main.py --keys .aws/credentials", "`env` or `secrets`"),
        ("python main.py --model weights/model.pt", "remove `weights/` from `ignore`"),
        ("vllm serve weights", "remove `weights/` from `ignore`"),
        ("python main.py --input out.log", 'add "!out.log" to `ignore`'),
        ("python main.py --config fnplane.yaml", "in another file"),
        ("python ROOT/src/app.py", "write `src/app.py` in its place"),
        ("uvicorn main:app --app-dir=ROOT", "write `.` in its place"),
        ("python ../shared/tool.py", "outside the folder"),
    ],
)
def test_a_command_that_names_something_left_out_is_refused_with_advice(folder, command, advice):
    with pytest.raises(Invalid, match=re.escape(advice)):
        folder.check_command(shlex.split(command.replace("ROOT", str(folder.directory))))


@pytest.mark.parametrize(
    "command",
    [
        "uvicorn main:app --host 0.0.0.0 --port $PORT",
        "env MODE=env python -m venv /tmp/other",
        "/usr/bin/env python ./main.py '' --url http://localhost/weights/model.pt",
        "python main.py --log-file out.log --access-logfile=out.log new.log",
        "python main.py --output-dir outputs --cache_dir .cache outputs/new",
        "uvicorn weights:build --uds app.sock",
        "npm run build",
        "sh -c 'mkdir -p outputs && exec env python main.py >> out.log 2>&1 | tee -a out.log'",
        "sh -c 'cd /opt/tool && .venv/bin/python main.py'",
        "sh -c 'cd src && python ../main.py weights'",
        'sh -c "python main.py # it\'s fine"',
        "python -c 'import os; print(os.environ)'",
        f"python main.py {'x' * 5000}",
    ],
    ids=lambda command: command[:50],
)
def test_an_ordinary_command_is_accepted(folder, command):
    assert folder.check_command(shlex.split(command)) is None
