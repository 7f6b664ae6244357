import json

import pytest

from longstride import SetupError
from longstride.prompts import ChatPrompt, ask, read_prompts

HELLO = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "category": "chat"})


def read(tmp_path, text, name="prompts.jsonl"):
    (tmp_path / name).write_bytes(text.encode())
    return read_prompts(tmp_path / name)


def test_built_in_prompts_are_distinct_and_varied():
    prompts = read_prompts(None)
    assert len({prompt.messages[0]["content"] for prompt in prompts}) == len(prompts) >= 24
    assert len({prompt.category for prompt in prompts}) >= 6


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, name):
    assert read(tmp_path, f"\ufeff\r\n{HELLO}\r\n \r\n{HELLO}", name) == [ask("Hello", "chat")] * 2


def test_plain_text_has_a_prompt_on_each_line(tmp_path):
    prompts = read(tmp_path, "[draft] One\u2028more\n\n{x} two\n", "prompts.txt")
    assert prompts == [ask("[draft] One\u2028more"), ask("{x} two")]


def test_a_conversation_ends_with_the_last_user_turn(tmp_path):
    speakers = ["system", "human", "gpt", "human", "gpt"]
    turns = [{"from": name, "value": str(index)} for index, name in enumerate(speakers)]
    roles = ["system", "user", "assistant", "user"]
    expected = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    assert read(tmp_path, json.dumps({"conversations": turns})) == [ChatPrompt(expected)]


def test_content_may_be_text_parts(tmp_path):
    parts = [{"type": "text", "text": "Hello"}]
    line = json.dumps({"messages": [{"role": "user", "content": parts}]})
    assert read(tmp_path, line) == [ask("Hello")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (HELLO[:-3], "one whole JSON object"),
        ("[" * 100_000, "one whole JSON object"),
        ('{"prompt": "Hello"}', '"messages" or "conversations"'),
        ('{"messages": [{"role": "narrator", "content": "x"}]}', "not 'narrator'"),
        ('{"messages": [{"role": "system", "content": "x"}]}', "no turn is the user's"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "must be text"),
        (r'{"messages": [{"role": "user", "content": "\ud800"}]}', "surrogates"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_reported_by_number(tmp_path, line, cause):
    with pytest.raises(SetupError, match=f"line 3: .*{cause}"):
        read(tmp_path, f"{HELLO}\n\n{line}\n")


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(SetupError, match="has no prompts"):
        read(tmp_path, "\n")
