"""Tests of the chat example, with OpenAI's Python package and a real model on llama.cpp's server."""

import shutil
from pathlib import Path

import pytest

from fnplane.deploy import desired_state
from tests.support.llms import openai_client
from tests.support.servers.chat_model import CHAT_EXAMPLE, chat_example
from tests.support.waiting import until

pytestmark = pytest.mark.real

QUESTION = "What is the capital of France?"


def definition_in(file, plane):
    offers = {"CPU": ["NCP.CPU_1x"], "H100": ["NCP.GPU.H100_1x"]}
    # The code is copied under the control plane's directory, so the test's cleanup kills the processes that run it.
    desired = desired_state.read_desired_state(file, None, {}, lambda: offers, plane.directory / "code")
    if desired.code:
        desired.code.write_copy()
    return desired.definition.model_dump(mode="json", exclude_none=True)


def test_openai_package_wakes_a_real_model_and_chats_with_it(plane):
    (directory := plane.directory / "chat").mkdir()
    for name in (".llama", "model.gguf"):
        (directory / name).symlink_to(chat_example() / name)
    definition = definition_in(Path(shutil.copy(CHAT_EXAMPLE / "fnplane.yaml", directory)), plane)
    definition["containerArgs"] += " --threads 1"  # llama.cpp's threads busy-wait for each other.
    definition["models"][0]["llmConfig"]["tokenRateLimit"] = "1000-W"
    function = plane.register(definition).deploy(minInstances=0, scaleToZeroAfter="PT2S")
    model = f"{function.id}/smollm2"
    request = {"model": model, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}

    with openai_client(plane) as client:
        assert not function.instances()
        chunks = list(client.chat.completions.create(**request, stream=True))
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert {chunk.model for chunk in chunks} == {model}

        until(lambda: not function.instances())
        raw = client.chat.completions.with_raw_response.create(**request)
        completion = raw.parse()
        assert "Paris" in completion.choices[0].message.content
        # The streamed call was charged the tokens that the server counted, although it did not ask for usage.
        reserved = 5 + len(QUESTION) // 4 + request["max_tokens"]
        assert int(raw.headers["x-ratelimit-remaining-tokens"]) == 1000 - completion.usage.total_tokens - reserved

        response = client.responses.create(model=model, input=QUESTION, temperature=0, max_output_tokens=12)
        assert "Paris" in response.output_text


def test_the_definition_for_vllm_is_accepted(plane):
    definition = definition_in(CHAT_EXAMPLE / "vllm.yaml", plane)
    assert plane.register(definition).registered["models"] == definition["models"]
