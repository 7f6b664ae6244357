"""`longstride batch` against a real router."""

import json
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from longstride.cli.main import main
from longstride.v1.job_pb2 import FINISH_ABORT, FINISH_ERROR, Run
from tests.router.harness import CONTEXT, HI, serving, wait_for

REPLY = "One \u2028 two."


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def numbered(count):
    return [line(f"r{i}", prompt=[100 + i]) for i in range(count)]


class Job:
    """An input, an output and the server that runs them."""

    def __init__(self, server, folder):
        self.scheduler = server.scheduler
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        ports = [f"--port={server.config.port}", f"--grpc-port={server.config.grpc_port}"]
        self.arguments = ["batch", str(self.input), str(self.output), *ports]

    def write(self, lines):
        self.input.write_text("\n".join(lines) + "\n")

    def run(self, *flags):
        self.scheduler.jobs.clear()
        self.scheduler.ids.clear()
        return main([*self.arguments, *flags])

    def lines(self):
        return [json.loads(text) for text in self.output.read_text().splitlines()]

    def prompts_run(self):
        return sorted(job.prompt[0] - 100 for job in self.scheduler.jobs)

    def assert_complete(self, count):
        found = [(each["custom_id"], each["error"]) for each in self.lines()]
        assert found == [(f"r{i}", None) for i in range(count)]
        assert {path.name for path in self.output.parent.iterdir()} == {"in.jsonl", "out.jsonl"}


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    server.say(REPLY)
    server.scheduler.busy = False
    server.scheduler.submissions.clear()
    return Job(server, tmp_path)


def test_each_route_is_answered_in_openais_format(job):
    job.write(
        [
            line("chat", "/v1/chat/completions", model="smol", messages=HI, n=2, stream=True),
            line("text", prompt="Hi", max_tokens=20),
            line("response", "/v1/responses", input="Hi"),
        ]
    )
    assert job.run("--max-tokens=30") == 0
    assert sorted(each.max_tokens for each in job.scheduler.jobs) == [20, 30, 30, 30]
    lines = job.lines()
    assert [each["custom_id"] for each in lines] == ["chat", "text", "response"]
    for each in lines:
        assert list(each) == ["id", "custom_id", "response", "error"] and each["error"] is None
        assert each["response"]["status_code"] == 200
        assert each["response"]["body"]["id"].endswith(each["response"]["request_id"])
    chat, text, response = (each["response"]["body"] for each in lines)
    assert [choice["message"]["content"] for choice in chat["choices"]] == [REPLY] * 2
    assert text["choices"][0]["text"] == response["output"][0]["content"][0]["text"] == REPLY


def test_a_misspelt_field_is_reported_once(job, caplog):
    job.write([line("a", prompt="Hi"), line("b", prompt="Hi", max_token=3)])
    assert job.run('--options={"temprature": 0}', "--concurrency=1") == 0
    assert [text for text in caplog.messages if "ignores" in text] == [
        "the server ignores the unknown field 'temprature', as in line 1",
        "the server ignores the unknown field 'max_token', as in line 2",
    ]


def test_a_file_cut_anywhere_resumes_with_only_what_is_missing(job):
    job.write(numbered(6))
    assert job.run() == 0
    generator = random.Random(0)
    lines = job.output.read_bytes().splitlines(keepends=True)
    generator.shuffle(lines)
    data, first = b"".join(lines), len(lines[0])
    for cut in [
        0,
        1,
        first - 1,
        first,
        first + 5,
        len(data),
        *generator.sample(range(len(data)), 8),
    ]:
        job.output.write_bytes(data[:cut])
        kept = [text for text in lines if text[:-1] in data[:cut]]
        assert job.run() == 0
        job.assert_complete(6)
        assert len(job.prompts_run()) == 6 - len(kept)
        assert all(text in job.output.read_bytes() for text in kept)


def test_a_full_disk_is_reported_and_resumed(job):
    job.write(numbered(20))
    full = subprocess.run(
        [sys.executable, "-m", "longstride", *job.arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        capture_output=True,
        text=True,
    )
    assert full.returncode == 1 and "Traceback" not in full.stderr
    assert "run the same command again" in full.stderr
    num_whole = job.output.read_bytes().count(b"\n")
    assert job.run() == 0 and len(job.prompts_run()) == 20 - num_whole < 20
    job.assert_complete(20)


def test_only_passing_failures_and_corrected_lines_run_again(job, server, capsys, caplog):
    lines = [*numbered(3), line("r3", prompt=[103] * CONTEXT)]
    job.write(lines)
    job.scheduler.runs = []  # The jobs wait until they are ended here.
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(job.run)
        wait_for(lambda: len(job.scheduler.submissions) == 3)
        ids = {each.job.prompt[0] - 100: each.id for each in job.scheduler.submissions}
        server.say(REPLY)
        job.scheduler.send(ids[0], Run(token_ids=[5], finish=FINISH_ABORT))  # It is sent again.
        job.scheduler.send(ids[1], Run(finish=FINISH_ERROR, error="NaN logits"))
        job.scheduler.send(ids[2], Run(finish=FINISH_ERROR, error="bad grammar"), invalid=True)
    assert status.result() == 1 and job.prompts_run() == [0, 0, 1, 2]
    assert [each["response"]["status_code"] for each in job.lines()] == [200, 500, 400, 400]
    assert job.lines()[3]["error"]["code"] == "context_length_exceeded"
    assert "3 of 4 requests failed" in capsys.readouterr().err
    assert "line 2 failed: 'NaN logits'" in caplog.text

    assert job.run() == 1 and job.prompts_run() == [1]
    job.write([*lines[:2], line("r2", prompt=[102, 1]), line("r3", prompt=[103]), numbered(5)[4]])
    assert job.run() == 0 and job.prompts_run() == [2, 3, 4]
    job.assert_complete(5)


def test_a_server_that_stays_full_leaves_the_requests_for_a_later_run(job, capsys):
    job.write(numbered(40))
    job.scheduler.busy = True
    assert job.run("--retry-seconds=0") == 1
    assert "for the remaining 40 requests" in capsys.readouterr().err and not job.lines()
    job.scheduler.busy = False
    assert job.run() == 0
    job.assert_complete(40)


def test_two_runs_cannot_write_one_output(job, capsys):
    job.write(numbered(1))
    job.scheduler.runs = []
    job.scheduler.ids.clear()
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(job.run)
        wait_for(lambda: job.scheduler.ids)
        status = main(job.arguments)
        job.scheduler.send(job.scheduler.ids[0], Run(finish=FINISH_ERROR, error="end"))
    assert (first.result(), status, len(job.lines())) == (1, 1, 1)
    assert "another batch is writing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lines", "flags", "change", "message"),
    [
        (
            [line("r0", prompt=[7]), numbered(2)[1]],
            [],
            bytes,
            "answers another request than line 1",
        ),
        (numbered(2), ["--seed=1"], bytes, "or one with other options"),
        (numbered(1), [], bytes, "line 2 has the custom_id 'r1', which the input lacks"),
        (numbered(2), [], lambda data: data * 2, "line 3 repeats the custom_id 'r0'"),
        (numbered(2), [], lambda data: data[:30] + data, "line 1 is not a line of a batch's"),
        (numbered(2), [], lambda _: b"my notes", "line 1 is not a line of a batch's"),
        (numbered(2), [], lambda _: numbered(1)[0].encode(), "line 1 is not a line of a batch's"),
    ],
)
def test_an_output_of_something_else_is_left_alone(job, capsys, lines, flags, change, message):
    job.write(numbered(2))
    assert job.run() == 0
    job.output.write_bytes(before := change(job.output.read_bytes()))
    job.write(lines)
    assert job.run(*flags) == 1 and not job.prompts_run()
    assert message in capsys.readouterr().err and job.output.read_bytes() == before


def test_the_output_may_not_be_the_input(job, capsys):
    job.write(numbered(2))
    job.output.symlink_to(job.input)
    assert job.run() == 1 and "is the input itself" in capsys.readouterr().err
    assert job.input.read_text().splitlines() == numbered(2)


def test_bad_lines_are_reported_by_number_and_nothing_runs(job, caplog):
    good = json.loads(line("a", prompt="Hi"))
    problems = {
        json.dumps(good): "has the same custom_id as line 1",
        '{"custom_id": "b", ': "is not one whole JSON object",
        "[1]": "must be one JSON object",
        json.dumps(good | {"custom_id": 5}): "needs a custom_id",
        json.dumps(good | {"method": "GET"}): "needs the method POST",
        json.dumps(good | {"url": "/v1/embeddings"}): "needs a url",
        json.dumps(good | {"body": "Hi"}): "needs a body",
        '{"custom_id": "\xe9"}': "is not UTF-8",
        "[" * 5000: "may nest at most",
    }
    job.input.write_text("\n".join([json.dumps(good), "", *problems]), "latin-1")
    assert job.run() == 1 and not job.output.exists() and not job.prompts_run()
    for number, problem in enumerate(problems.values(), 3):
        assert f"in.jsonl, line {number} {problem}" in caplog.text


def test_a_file_saved_on_windows_is_the_same_input(job):
    job.write(numbered(3))
    assert job.run() == 0
    job.input.write_text("\r\n\r\n".join(numbered(4)).replace(": ", ":"), "utf-8-sig", newline="")
    assert job.run() == 0 and job.prompts_run() == [3]
    job.assert_complete(4)
