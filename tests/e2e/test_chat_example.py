"""Tests of the chat example, with OpenAI's Python package and a real model on llama.cpp's server."""

import shutil
from pathlib import Path

import pytest

from fnplane.rollout import wish
from tests.e2e.llms import sdk
from tests.servers.models import CHAT_EXAMPLE, chat_example
from tests.waiting import until

pytestmark = pytest.mark.real

QUESTION = "What is the capital of France?"


def definition_in(file, plane):
    offers = {"CPU": ["NCP.CPU_1x"], "H100": ["NCP.GPU.H100_1x"]}
    # The code is copied under the control plane's directory, so the test's cleanup kills the processes that run it.
    wished = wish.read(file, None, {}, lambda: offers, plane.directory / "code")
    if wished.code:
        wished.code.keep()
    return wished.definition.model_dump(mode="json", exclude_none=True)


def test_openais_package_wakes_a_real_model_and_chats_with_it(plane):
    (directory := plane.directory / "chat").mkdir()
    for name in (".llama", "model.gguf"):
        (directory / name).symlink_to(chat_example() / name)
    definition = definition_in(Path(shutil.copy(CHAT_EXAMPLE / "fnplane.yaml", directory)), plane)
    definition["containerArgs"] += " --threads 1"  # llama.cpp's threads busy-wait for each other.
    definition["models"][0]["llmConfig"]["tokenRateLimit"] = "1000-W"
    function = plane.register(definition).deploy(minInstances=0, scaleToZeroAfter="PT2S")
    model = f"{function.id}/smollm2"
    asked = {"model": model, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}

    with sdk(plane) as client:
        assert not function.instances()
        chunks = list(client.chat.completions.create(**asked, stream=True))
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert {chunk.model for chunk in chunks} == {model}

        until(lambda: not function.instances())
        raw = client.chat.completions.with_raw_response.create(**asked)
        whole = raw.parse()
        assert "Paris" in whole.choices[0].message.content
        # The streamed call was charged the tokens that the server counted, although it did not ask for usage.
        reserved = 5 + len(QUESTION) // 4 + asked["max_tokens"]
        assert int(raw.headers["x-ratelimit-remaining-tokens"]) == 1000 - whole.usage.total_tokens - reserved

        response = client.responses.create(model=model, input=QUESTION, temperature=0, max_output_tokens=12)
        assert "Paris" in response.output_text


def test_the_definition_for_vllm_is_accepted(plane):
    definition = definition_in(CHAT_EXAMPLE / "vllm.yaml", plane)
    assert plane.register(definition).registered["models"] == definition["models"]
