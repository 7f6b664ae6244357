import json
import random

import pytest

from longstride import SetupError
from longstride.prompts.reading import ChatPrompt, read_prompts, user_prompt
from longstride.rpc.messages import build_request

VIDEO_RESULT = '{"role": "tool", "content": [{"type": "video"}]}'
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
    assert (
        read(tmp_path, f"\ufeff\r\n{HELLO}\r\n \r\n{HELLO}", name)
        == [user_prompt("Hello", "chat")] * 2
    )


def test_plain_text_has_a_prompt_on_each_line(tmp_path):
    prompts = read(tmp_path, "[draft] One\u2028more\n\n{x} two\n", "prompts.txt")
    assert prompts == [user_prompt("[draft] One\u2028more"), user_prompt("{x} two")]


def test_a_conversation_ends_with_the_last_user_turn(tmp_path):
    speakers = ["system", "human", "gpt", "human", "gpt"]
    turns = [{"from": name, "value": str(index)} for index, name in enumerate(speakers)]
    roles = ["system", "user", "assistant", "user"]
    expected = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    assert read(tmp_path, json.dumps({"conversations": turns})) == [ChatPrompt(expected)]


def test_content_may_be_text_parts(tmp_path):
    parts = [{"type": "text", "text": "Hello"}]
    line = json.dumps({"messages": [{"role": "user", "content": parts}]})
    (prompt,) = read(tmp_path, line)
    assert build_request(prompt.messages, {}) == build_request(user_prompt("Hello").messages, {})


ROWS = [{"prompt": "Hello", "category": "chat"}, json.loads(HELLO)]


@pytest.mark.parametrize("name", ["prompts.json", "prompts.jsonl", "prompts.txt"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
        "\n".join(json.dumps(row, indent="\t") for row in ROWS),
        f"\ufeff{HELLO}\n\ufeff{HELLO}\n",
        HELLO * 2,
    ],
    ids=["array", "indented array", "indented objects", "joined files", "no line ends"],
)
def test_json_is_read_however_it_is_laid_out(tmp_path, text, name):
    assert read(tmp_path, text, name) == [user_prompt("Hello", "chat")] * 2


def test_a_row_may_be_a_string_or_a_list_of_turns(tmp_path):
    turns = json.dumps(user_prompt("c").messages)
    assert read(tmp_path, f'["a", "b\\nb"]\n{turns}\n[{turns}]') == [
        *map(user_prompt, ["a", "b\nb", *"cc"])
    ]


def test_input_is_the_question_where_there_is_no_other(tmp_path):
    rows = [{"instruction": "", "input": "a"}, {"input": [{"role": "user", "content": "b"}]}]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    assert read_prompts(path) == [user_prompt("a"), user_prompt("b")]


def test_json_after_a_plain_line_is_never_taken_as_text(tmp_path):
    assert read(tmp_path, f"Hi\n{HELLO}\n", "prompts.txt") == [
        user_prompt("Hi"),
        user_prompt("Hello", "chat"),
    ]
    with pytest.raises(SetupError, match="line 2: expected one whole JSON"):
        read(tmp_path, f"Hi\n{HELLO[:-3]}\n", "prompts.txt")
    with pytest.raises(SetupError, match="line 1: expected one whole JSON"):
        read(tmp_path, f"Hi\n{HELLO}\n")


def test_a_bad_item_of_an_array_is_reported_by_number(tmp_path):
    with pytest.raises(SetupError, match="item 3 of the array on line 2: expected"):
        read(tmp_path, "\n" + json.dumps([*ROWS, 7], indent=2))


def test_tables_and_other_encodings_are_refused(tmp_path):
    with pytest.raises(SetupError, match="is a table"):
        read(tmp_path, "id,prompt\n1,Hello\n", "prompts.csv")
    with pytest.raises(SetupError, match="is not UTF-8"):
        read(tmp_path, "Hello".encode("utf-16-le").decode(), "prompts.txt")


def test_everything_skipped_or_changed_is_logged_with_a_count(tmp_path, caplog):
    asked, answer = {"role": "user", "content": "a", "country": "Peru"}, {"role": "assistant"}
    rows = [
        {"conversation": [asked, answer], "id": 1, "system": float("nan")},
        {"messages": [answer], "id": 2},
        {"turns": ["b\ud83c", "c"], "tools": None},
    ]
    assert read(tmp_path, "\n".join(map(json.dumps, rows))) == [
        user_prompt("a"),
        user_prompt("b\ufffd"),
    ]
    assert set(caplog.messages) == {
        "the column 'id' is not used: 2 rows, such as at line 1",
        "the last answer is left out, since the model gives its own: 2 rows, such as at line 1",
        "a turn's field 'country' is not used: 1 row at line 1",
        "the row asks nothing, and is skipped: 1 row at line 2",
        "half of a surrogate pair becomes U+FFFD: 1 row at line 3",
        "only the first of the user's turns is used: 1 row at line 3",
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (HELLO[:-3], "one whole JSON object"),
        ("[" * 100_000, "one whole JSON object"),
        ('{"text": "Hello"}', '"messages" or "conversations"'),
        ("Hello", "one whole JSON object"),
        ("{'messages': []}", "double quotes"),
        ('{"messages": [{"role": "user", "text": "x"}]}', "needs its text"),
        ('{"instruction": "Add", "input": 7}', "must be text"),
        ('{"prompt": "x", "tools": "[{"}', "tools is text, but not valid JSON"),
        ('{"prompt": "x", "tools": [{"description": "y"}]}', "tools.0.function.name is required"),
        ('{"prompt": "x", "chat_template_kwargs": [1]}', "must be an object"),
        ('{"messages": [{"role": "narrator", "content": "x"}]}', "not 'narrator'"),
        ('{"messages": [{"role": "system", "content": "x"}]}', "no turn is the user's"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text"),
        ('{"messages": [{"role": "user", "content": "x", "images": ["a"]}]}', "is image input"),
        (f'[{{"role": "user", "content": "x"}}, {VIDEO_RESULT}]', "is video input"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_reported_by_number(tmp_path, line, cause):
    with pytest.raises(SetupError, match=f"line 3: .*{cause}"):
        read(tmp_path, f"{HELLO}\n\n{line}\n")


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(SetupError, match="has no prompts"):
        read(tmp_path, "\n")


def test_any_row_is_read_or_refused_by_line(tmp_path):
    rng = random.Random(0)
    names = "role from content value tool_calls function_call function name arguments type text "
    names += "messages prompt turns input history system tools tool_choice body reasoning"
    atoms = [
        None,
        True,
        7,
        1.5,
        float("nan"),
        "",
        "x",
        "[1]",
        "{}",
        "user",
        "function_call",
        "tool",
    ]

    def fields(depth):
        return {name: value(depth) for name in rng.sample(names.split(), rng.randint(0, 2))}

    def value(depth):
        if not depth or rng.random() < 0.5:
            return rng.choice(atoms)
        return rng.choice([fields(depth - 1), [value(depth - 1), value(depth - 1)]])

    num_refused = 0
    for _ in range(1000):
        turns = [*user_prompt("Hi").messages, {"role": rng.choice(atoms[-3:]), "content": "{}"}]
        turns[1] |= fields(3)
        row = rng.choice([{"messages": turns}, {"instruction": "Hi"}]) | fields(3)
        try:
            assert len(read(tmp_path, f"{HELLO}\n{json.dumps(row)}")) in (1, 2)
        except SetupError as error:
            assert "line 2: " in str(error)
            num_refused += 1
    assert 100 < num_refused < 900
