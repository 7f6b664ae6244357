"""Launch lines as model cards, recipes and manifests write them, after `vllm serve` or
`sglang serve`. Each gives its settings and its noted flags, or an error."""

import json
import re
import shlex
from pathlib import Path

import pytest

from longstride.cli.main import build_parser, main
from longstride.cli.options import given_settings
from longstride.config import Config, check_option, command_line
from longstride.errors import SetupError
from longstride.launch_line import table
from longstride.launch_line.rules import Followed, Keys, Merged, Noted, Refused, Sets
from longstride.launch_line.translate import RULES, LaunchLine, find_rule

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
NESTED_YARN = json.dumps({"text_config": {"rope_parameters": YARN}})
SGLANG_CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1"


def chain(algorithm, steps, **others):
    return {
        "speculative_algorithm": algorithm,
        "speculative_num_steps": steps,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": steps + 1,
        **others,
    }


def parse(line):
    return build_parser().parse_args(["serve", *shlex.split(line)])


VLLM_LINES = [
    (
        "Qwen/Qwen3.6-27B --port 8000 --tensor-parallel-size 8 --max-model-len 262144 "
        "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder",
        dict(port=8000, tp=8, max_model_len=262144, reasoning_parser="qwen3",
             tool_call_parser="qwen3_coder"),
        "--enable-auto-tool-choice",
    ),
    (
        """Qwen/Qwen3.6-35B-A3B --speculative-config '{"method": "mtp", """
        """"num_speculative_tokens": 2}'""",
        chain("mtp", 2),
        "",
    ),
    (
        "Qwen/Qwen3.5-397B-A17B-FP8 -tp 2 --enable-expert-parallel --language-model-only "
        "--enable-prefix-caching",
        dict(tp=2),
        "--enable-expert-parallel --language-model-only --enable-prefix-caching",
    ),
    (
        "--model Qwen/Qwen3.5-35B-A3B --host 0.0.0.0 --port 8000 --api-key one two",
        dict(host="0.0.0.0", port=8000, api_key=["one", "two"]),
        "",
    ),
    (
        f"Qwen/Qwen3.5-27B --hf-overrides '{NESTED_YARN}' --max-model-len 1010000",
        dict(hf_overrides=NESTED_YARN, max_model_len=1010000),
        "",
    ),
    (
        f"Qwen/Qwen3-8B --rope-scaling '{json.dumps(YARN)}' --hf-overrides.rope_theta 1e6",
        dict(hf_overrides=json.dumps({"rope_scaling": YARN, "rope_theta": 1e6})),
        "",
    ),
    (
        "Qwen/Qwen3.6-35B-A3B-FP8 --moe-backend triton --linear-backend triton "
        """--default-chat-template-kwargs '{"enable_thinking": false}'""",
        dict(chat_template_kwargs='{"enable_thinking": false}'),
        "--moe-backend --linear-backend",
    ),
    (
        "Qwen/Qwen3.6-35B-A3B --enable-chunked-prefill --max-num-batched-tokens 8192 "
        "--mamba-cache-mode align --gdn-prefill-backend triton",
        dict(max_batch_tokens=8192),
        "--enable-chunked-prefill --mamba-cache-mode --gdn-prefill-backend",
    ),
    (
        "/models/Qwen3.6-27B --data-parallel-size 1 --seed 1024 --max-num-seqs 32 "
        """--speculative_config '{"method":"qwen3_next_mtp","num_speculative_tokens":2,"""
        """"disable_padded_drafter_batch":false}' --compilation-config '{"mode":3}'""",
        chain("mtp", 2, random_seed=1024, max_running_requests=32),
        "--data-parallel-size --speculative-config.disable_padded_drafter_batch "
        "--compilation-config",
    ),
    (
        "Qwen/Qwen3-Next-80B-A3B-Instruct --tokenizer-mode auto --gpu-memory-utilization 0.8 "
        "--served-model-name qwen3-next --no-enable-chunked-prefill",
        dict(gpu_memory_utilization=0.8, served_model_name="qwen3-next"),
        "--tokenizer-mode --no-enable-chunked-prefill",
    ),
    (
        "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8 --served-model-name coder gpt-4o "
        "--max-model-len 32K --kv-cache-dtype auto --download-dir /data --disable-log-requests",
        dict(served_model_name="coder,gpt-4o", max_model_len=32768, download_dir="/data",
             request_log=False),
        "--kv-cache-dtype",
    ),
    (
        """Qwen/Qwen3.5-27B --speculative-config '{"method":"dflash","model":"z-lab/Qwen3.5-27B"""
        """-DFlash","num_speculative_tokens":15}' --attention-backend flash_attn """
        "--max-num-batched-tokens 32768",
        chain("dflash", 15, draft="z-lab/Qwen3.5-27B-DFlash", max_batch_tokens=32768),
        "--attention-backend",
    ),
    (
        "Qwen/Qwen3-32B --speculative-config.model RedHatAI/Qwen3-32B-speculator.eagle3 "
        "--speculative-config.method=eagle3 --speculative_config.num_speculative_tokens 3",
        chain("eagle3", 3, draft="RedHatAI/Qwen3-32B-speculator.eagle3"),
        "",
    ),
    (
        """Qwen/Qwen3-8B -sc '{"method": "ngram", "num_speculative_tokens": 5, """
        """"prompt_lookup_max": 4}' -O3 -cc.mode=3""",
        chain("ngram", 5),
        "-sc.prompt_lookup_max -O3 -cc",
    ),
    (
        "Qwen/Qwen3-8B --spec-method draft_model --spec-model Qwen/Qwen3-0.6B --spec-tokens 4",
        chain("standalone", 4, draft="Qwen/Qwen3-0.6B"),
        "",
    ),
    (
        "Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1 --max-model-len auto",
        dict(reasoning_parser="deepseek_r1", max_model_len=None),
        "--enable-reasoning",
    ),
    (
        "meta-llama/Llama-3.1-8B-Instruct --tool-call-parser llama3_json --chat-template t.jinja "
        "--dtype half --max-model-len 32k --async-scheduling --swap-space 16 --block-size 32",
        dict(tool_call_parser="llama3_json", chat_template="t.jinja", dtype="float16",
             max_model_len=32000, disable_overlap_schedule=False, page_size=32),
        "--swap-space",
    ),
    (
        """meta-llama/Llama-3.3-70B-Instruct -q fp8 --allowed-origins '["http://a.test", """
        """"http://b.test"]' --ssl-keyfile k.pem --ssl-certfile c.pem """
        "--otlp-traces-endpoint grpc://localhost:4317",
        dict(quantization="fp8", allowed_origins="http://a.test,http://b.test",
             tls_key_file="k.pem", tls_cert_file="c.pem",
             otlp_traces_endpoint="grpc://localhost:4317"),
        "",
    ),
    (
        "mistralai/Mistral-7B-Instruct-v0.3 --trust-remote-code --enable-chunked-prefill "
        "--max_num_batched_tokens 1024",
        dict(max_batch_tokens=1024),
        "--trust-remote-code --enable-chunked-prefill",
    ),
    (
        "mistralai/Mistral-7B-Instruct-v0.3 --config_format mistral --load_format mistral "
        "--limit_mm_per_prompt image=10 --tool-call-parser mistral",
        dict(tool_call_parser="mistral"),
        "--config-format --load-format --limit-mm-per-prompt",
    ),
    (
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B --tensor-parallel-size 2 --max-model-len 32768 "
        "--enforce-eager",
        dict(tp=2, max_model_len=32768, disable_cuda_graph=True),
        "",
    ),
    (
        "Qwen/Qwen3.5-27B --tensor-parallel 2 --gpu-memory-util 0.8 --logprobs-mode raw_logprobs "
        "--disable-frontend-multiprocessing --no-disable-hybrid-kv-cache-manager",
        dict(tp=2, gpu_memory_utilization=0.8),
        "--logprobs-mode --disable-frontend-multiprocessing --no-disable-hybrid-kv-cache-manager",
    ),
]  # fmt: skip

SGLANG_LINES = [
    ("--model Qwen/Qwen3-Next-80B-A3B-Instruct --tp 4", dict(tp=4), ""),
    ("--model-path Qwen/Qwen3-8B --log-level INFO", dict(log_level="info"), ""),
    (
        "--model-path Qwen/Qwen3.5-27B --tp-size 8 --mem-fraction-static 0.8 --context-length "
        f"262144 --speculative-algo NEXTN {SGLANG_CHAIN} --speculative-num-draft-tokens 4",
        chain("mtp", 3, tp=8, gpu_memory_utilization=0.8, max_model_len=262144),
        "",
    ),
    (
        f"--model-path Qwen/Qwen3.6-27B --json-model-override-args '{NESTED_YARN}'",
        dict(hf_overrides=NESTED_YARN),
        "",
    ),
    (
        "--model-path Qwen/Qwen3.5-35B-A3B --speculative-algorithm DFLASH "
        "--speculative-draft-model-path z-lab/Qwen3.5-35B-A3B-DFlash --attention-backend fa3 "
        "--speculative-draft-attention-backend fa4 --mamba-scheduler-strategy extra_buffer",
        dict(speculative_algorithm="dflash", draft="z-lab/Qwen3.5-35B-A3B-DFlash"),
        "--attention-backend --speculative-draft-attention-backend --mamba-scheduler-strategy",
    ),
    (
        "--model-path Qwen/Qwen3.8-27B-FP8 --disable-prefill-cuda-graph --max-mamba-cache-size 16 "
        "--speculative-draft-model-quantization unquant --sleep-on-idle --enable-metrics",
        dict(draft_quantization="unquant"),
        "--disable-prefill-cuda-graph --max-mamba-cache-size --sleep-on-idle --enable-metrics",
    ),
    (
        "--model meta-llama/Llama-3.1-8B --speculative-algorithm EAGLE3 --speculative-draft "
        f"./head {SGLANG_CHAIN} --speculative-num-draft-tokens 4 --mem-fraction 0.6 "
        "--cuda-graph-max-bs 2 --dtype float16",
        chain("eagle3", 3, draft="./head", gpu_memory_utilization=0.6, dtype="float16"),
        "--cuda-graph-max-bs",
    ),
    (
        "--model-path Qwen/Qwen3-235B-A22B-FP8 --tp 4 --ep-size 4 --chunked-prefill-size -1 "
        "--cuda-graph-bs 1 2 4 --enable-cache-report --random-seed 7",
        dict(tp=4, random_seed=7),
        "--ep-size --chunked-prefill-size --cuda-graph-bs --enable-cache-report",
    ),
    (
        "--model-path Qwen/Qwen3-8B --load-format dummy --max-total-tokens 64K --log-requests",
        dict(random_weights=True, kv_tokens=65536, request_log=True),
        "",
    ),
    (
        "--model deepseek-ai/DeepSeek-R1-Distill-Llama-8B --trust-remote-code --port=30000 "
        "--api-key=key --enable-torch-compile --grammar-backend xgrammar",
        dict(port=30000, api_key=["key"]),
        "--trust-remote-code --enable-torch-compile --grammar-backend",
    ),
]  # fmt: skip


@pytest.mark.parametrize(("line", "expected", "noted"), VLLM_LINES + SGLANG_LINES)
def test_a_usual_line(line, expected, noted, caplog):
    args = parse(line)
    settings = given_settings(args)
    assert settings == {"model": next(word for word in line.split() if "/" in word), **expected}
    args.launch_line.log_notes()
    names = [name for note in caplog.messages for name in note.split(": ")[0].split(", ")]
    assert sorted(name.split()[0] for name in names) == sorted(noted.split())

    assert LaunchLine.from_keywords(settings).settings.items() <= settings.items()
    settings.pop("api_key", None)
    config = Config(**settings)
    assert Config(**given_settings(parse(shlex.join(command_line(config))))) == config


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m -dp 8 --enable-expert-parallel", "-dp 8 is refused: use --tp, or run several"),
        (
            "m --kv-cache-dtype fp8 --mamba-ssm-dtype bfloat16",
            "fp8 is refused.*bfloat16 is refused",
        ),
        ("m --no-enable-prefix-caching", "--no-enable-prefix-caching is refused.*cache_salt"),
        ("m --disable-radix-cache", "cache_salt"),
        ("m --quantization awq", "awq is refused.*FP8 checkpoint"),
        ("m --tokenizer_mode mistral", "mistral is refused: omit it"),
        ("m --enable-lora --lora-modules a=b c=d", "merge the adapter"),
        ("m --generation-config vllm", "generation_config.json"),
        ("m --override-generation-config.temperature 0.6", "generation_config.json"),
        ("m --ssl-cert-reqs 2 --middleware auth.Check", "reqs 2 is refused.*middleware is refused"),
        ("m --logprobs-mode processed_logprobs", "is refused.*before temperature"),
        ("m --worker-extension-cls rl.Worker", "is refused.*update-weights"),
        ("m --runner pooling", "only text generation"),
        ("m -sc.rejection_sample_method synthetic", "--simulate-accept-length"),
        ("m --structured-outputs-config.disable_any_whitespace true", "unknown .* key"),
        ("--model-path m --tensor-paralel-size 2", "did you mean --tensor-parallel-size[?]"),
        ("m --frobnicate 3", "unknown option '--frobnicate'; see --help"),
        ("m --max-num-seqs 2048", "--max-num-seqs must be from 1 to 1024"),
        ("m --max-model-len 32kb", "--max-model-len must be an integer"),
        ("m --port.x 1", "--port must be an integer"),
        ("m --hf-overrides {yarn}", "--hf-overrides is not valid JSON"),
        ("m --allowed-origins [*]", "not a valid JSON list"),
        ("m --model other", "give MODEL or --model, not both"),
        ("m --port 1 2", "too many arguments after --port"),
        ("m --config missing.yaml", "cannot read --config missing.yaml"),
    ],
)
def test_a_line_that_cannot_be_followed_gets_one_line(line, cause, capsys):
    assert main(["serve", *shlex.split(line)]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert re.search(cause, error)


@pytest.mark.parametrize(
    "line",
    [
        "m --api-keys=SECRET",
        "m --api-keys SECRET",
        "m --api-key=one SECRET",
        "--api-key SECRET m",
        "m --api-key -SECRET",
        "m --admin-api-key SECRET --hf-token SECRET --ssl-keyfile-password SECRET",
    ],
)
def test_no_error_quotes_a_secret(line, capsys):
    assert main(["serve", *line.split()]) == 1
    assert "SECRET" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --tp 1 --tp-size 2 --tp 3", {"tp": 3}),
        ("m --draft a --speculative-config.model b", {"draft": "a"}),
        ("m --enforce-eager --no-enforce-eager", {"disable_cuda_graph": False}),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("m --max-model-len 25.6k", {"max_model_len": 25600}),
        ("m --hf-overrides.architectures+ A,B", {"hf_overrides": '{"architectures": ["A", "B"]}'}),
    ],
)
def test_order_and_spelling(line, expected):
    assert given_settings(parse(line)) == {"model": "m", **expected}


def test_the_first_served_name_is_the_models_own():
    config = Config(**given_settings(parse("m --served-model-name a b a")))
    assert (config.model_name, config.model_names) == ("a", ["a", "b"])
    assert Config("x,y").model_names == ["x,y"]


def test_a_commands_own_option_prevails_over_the_table():
    args = build_parser().parse_args(["chat", "m", "--seed", "3", "-p", "--a_b c", "-pp", "1"])
    assert (args.seed, args.prompt, given_settings(args)) == (3, "--a_b c", {"model": "m"})


def test_keywords_take_the_same_spellings():
    line = LaunchLine.from_keywords(
        dict(
            model_path=Path("m"),
            tensor_parallel_size=1,
            speculative_config={"method": "mtp", "num_speculative_tokens": 2, "model": None},
            served_model_name=("a", "b"),
            hf_overrides={"rope_scaling": YARN},
            enforce_eager=True,
            enable_lora=False,
            api_key="key",
            revision=None,
        )
    )
    assert line.settings == chain("mtp", 2) | dict(
        model="m",
        tp=1,
        served_model_name="a,b",
        hf_overrides=json.dumps({"rope_scaling": YARN}),
        disable_cuda_graph=True,
        api_key=["key"],
    )
    with pytest.raises(SetupError, match="did you mean --tp-size"):
        LaunchLine.from_keywords({"tp_sise": 1})
    with pytest.raises(SetupError, match="no-enable-prefix-caching is refused"):
        LaunchLine.from_keywords({"enable_prefix_caching": False})


CONFIG_FILE = """\
# A comment.
model: m
tensor_parallel_size: 2

served-model-name: [3.10, café]
speculation: off
enforce-eager: true
no-request-log: true
revision: null
kv-cache-dtype: fp8
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
speculative-config: '{"num_speculative_tokens": 2}'
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_line_overrules_its_config_file(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(CONFIG_FILE, encoding, newline="\r\n")
    line = f"-tp 4 --kv-cache-dtype auto --config {tmp_path}/c.yaml -sc.method mtp"
    assert given_settings(parse(line)) == chain("mtp", 2) | dict(
        model="m",
        tp=4,
        served_model_name="3.10,café",
        speculation="off",
        disable_cuda_graph=True,
        request_log=False,
        hf_overrides=json.dumps({"rope_scaling": YARN}),
    )
    assert parse(f"other {line}").model == "other"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"port: 1\napi-key: 'SECRET", "not valid YAML, from line 2"),
        (b"api-key: *SECRET", "not valid YAML"),
        (b"api-key:SECRET", "must have a line `flag: value`"),
        (b"- port", "must have a line `flag: value`"),
        (b"prot: 1", "did you mean --port"),
        (b"host: caf\xe9", "not UTF-8"),
        (b"host: &a [*a]", "not valid YAML"),
        (b"hf-overrides: {a: !!python/name:os.getcwd ''}", "not valid YAML"),
        (b"hf-overrides: {a: 2020-01-01}", "only JSON's values"),
        (b"enforce-eager: maybe", "must be true or false"),
    ],
)
def test_a_bad_config_file(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_bytes(text)
    with pytest.raises(SetupError, match=cause) as raised:
        parse(f"m --config {tmp_path}/c.yaml")
    assert "SECRET" not in str(raised.value)


def outcomes(rules):
    for rule in rules.values():
        for outcome in rule.outcome, *rule.cases.values():
            yield from outcomes(outcome.rules) if isinstance(outcome, Keys) else [outcome]


def test_the_table_names_only_fields_and_flags_that_exist():
    fields = {*Config.__dataclass_fields__, "api_key"}
    for outcome in outcomes(RULES):
        match outcome:
            case Followed(field) | Merged(field):
                assert field in fields
            case Sets(settings):
                for field, value in settings.items():
                    check_option(Config.__dataclass_fields__[field], field, value)
            case Noted(text) | Refused(text):
                assert set(re.findall(r"--[a-z0-9-]+", text)) <= RULES.keys()


def test_no_flag_has_two_entries():
    names = [name for group in table.GROUPS for key in group for name in key.split()]
    assert sorted(names) == sorted(table.PEER_FLAGS)


def test_the_docs_say_what_the_table_does():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    sections = {part.split("\n")[0]: part for part in page.split("\n## ")}
    for title in "Followed", "Not needed", "Refused":
        rows = re.findall(r"^\| (`.*?) \|", sections[title], re.MULTILINE)
        examples = [example for row in rows for example in re.findall("`(.*?)`", row)]
        assert len(examples) > 10
        for example in examples:
            name, *value = example.split()
            rule = find_rule(name)
            case = str(not name.startswith("--no-")) if rule.is_switch else "".join(value)
            kind = type(rule.cases.get(case.lower(), rule.outcome))
            assert {Noted: "Not needed", Refused: "Refused"}.get(kind, "Followed") == title, example
