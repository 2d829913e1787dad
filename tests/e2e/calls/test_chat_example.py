"""Tests of the chat example and its tutorial, with OpenAI's Python package and a real model on llama.cpp's server."""

import shutil

import pytest
import yaml

from fnplane.client import Client
from fnplane.deploy import desired_state
from tests.support.llms import openai_client
from tests.support.manual import Terminal, code_blocks, delete_function
from tests.support.servers.chat_model import CHAT_EXAMPLE, chat_example
from tests.support.waiting import until

pytestmark = pytest.mark.real

QUESTION = "What is the capital of France?"


@pytest.fixture
def api(plane):
    with Client(plane.url, plane.token) as api:
        yield api
        delete_function(api, "chat")


def test_the_tutorial_deploys_a_real_model_that_openais_package_wakes_and_chats_with(embedded, plane, api, tmp_path):
    install_llama, deploy, ask = code_blocks("docs/tutorials/first-llm.md")
    assert "micromamba create" in install_llama  # `chat_example` has done this.
    terminal = Terminal(tmp_path / "home", data_dir=embedded.data_dir)
    file = shutil.copytree(CHAT_EXAMPLE, terminal.home / "examples/chat") / "fnplane.yaml"
    description = yaml.safe_load(file.read_text()) | {"scaleToZeroAfter": "2s"}
    description["command"] += " --threads 1"  # llama.cpp's threads busy-wait for each other.
    description["env"] |= {"HOME": str(chat_example()), "HF_HUB_OFFLINE": 1}
    description["llm"]["tokenLimit"] = "1000-W"
    file.write_text(yaml.safe_dump(description))

    printed = terminal.run(deploy + ask.replace("http://localhost:8080", plane.url))

    function = api.function("chat")
    model = f"{function.id}/smollm2"
    assert printed.endswith(f"{model}\nThe capital of France is Paris.\n")
    until(lambda: not api.describe(function.versions[0]).instances)

    request = {"model": model, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}
    with openai_client(plane) as client:
        raw = client.chat.completions.with_raw_response.create(**request)
        completion = raw.parse()
        assert (completion.model, "Paris" in completion.choices[0].message.content) == (model, True)
        # The streamed call was charged the tokens that the server counted, although it did not ask for usage.
        reserved = 5 + len(QUESTION) // 4 + request["max_tokens"]
        assert int(raw.headers["x-ratelimit-remaining-tokens"]) == 1000 - completion.usage.total_tokens - reserved

        response = client.responses.create(model=model, input=QUESTION, temperature=0, max_output_tokens=12)
        assert "Paris" in response.output_text


def test_the_definition_for_vllm_is_accepted(plane):
    desired = desired_state.read_desired_state(CHAT_EXAMPLE / "vllm.yaml", None, {}, lambda: None)
    definition = desired.definition.model_dump(mode="json", exclude_none=True)
    assert plane.register(definition).registered["models"] == definition["models"]
