"""The server's configuration. Every service receives all of it.

Each field of `Config` is also a command-line flag: launch_line/ turns flags into fields, and
`command_line` turns fields back into flags for a child process.
"""

from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from longstride.errors import SetupError

# Limits for one request. The workers size their device buffers by them.
MAX_TREE_NODES = 256
MAX_STOP_TOKENS = 64
MAX_LOGIT_BIAS = 1024
MAX_LOGPROBS = 20

MTP_PREFIX = "mtp."  # of the tensors of the draft head that a model's own checkpoint may hold


def option(default: Any, help: str, group: str, within: tuple[float, float] | None = None) -> Any:
    """Declare a field of Config. `group` is its section in `--help`, and `within` its range."""
    return field(default=default, metadata={"help": help, "group": group, "within": within})


def flag(name: str) -> str:
    """Return the command-line flag for a field's name, such as `--page-size` for `page_size`."""
    return "--" + name.replace("_", "-")


def check_option(spec: Field[Any], name: str, value: Any) -> None:
    """Refuse a value outside a field's range or choices. `name` is the flag that gave it."""
    within = spec.metadata.get("within")
    if within and value is not None and not within[0] <= value <= within[1]:
        raise SetupError(f"{name} must be from {within[0]} to {within[1]}, not {value}")
    if get_origin(spec.type) is Literal and value not in get_args(spec.type):
        raise SetupError(f"{name} must be one of {', '.join(get_args(spec.type))}, not {value!r}")


@dataclass(frozen=True)
class Config:
    """The model and every server option. Invalid values raise SetupError on construction."""

    model: str

    revision: str | None = option(None, "branch, tag or commit of the model", "model")
    download_dir: str | None = option(
        None, "folder that caches downloads (default: Hugging Face's cache)", "model"
    )
    hf_overrides: str | None = option(
        None, "JSON object of settings that overrule the model's config.json", "model"
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "auto is 16-bit on a GPU, and on a CPU where that is faster; else float32", "model"
    )
    quantization: Literal["auto", "fp8"] = option(
        "auto", "fp8 quantizes a 16-bit model as it loads, which changes its output", "model"
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N", "model")
    tp: int = option(
        1,
        "tensor-parallel size: shard the target over this many GPUs, starting at --device",
        "model",
        (1, 64),
    )
    max_model_len: int | None = option(
        None,
        "context length in tokens (default: the model's, or what fits in memory)",
        "model",
        (2, 2**24),
    )

    draft: str | None = option(
        None,
        "draft model: a Hugging Face name or a folder, whose kind is detected "
        "(default: the model's own MTP head, if it has one)",
        "speculation",
    )
    draft_revision: str | None = option(
        None,
        "branch, tag or commit of the draft model",
        "speculation",
    )
    draft_quantization: Literal["auto", "fp8", "unquant"] = option(
        "auto",
        "fp8 quantizes the drafter, which changes only acceptance; auto does so where it is faster",
        "speculation",
    )
    draft_device: str | None = option(
        None, "the drafter's device, if it is not the target's", "speculation"
    )
    speculation: Literal["auto", "off"] = option(
        "auto", "off disables speculative decoding", "speculation"
    )
    no_suffix: bool = option(False, "use the draft model without suffix matching", "speculation")
    speculative_algorithm: Literal[
        "auto", "eagle", "eagle3", "dflash", "dflash2", "dspark", "standalone", "mtp", "ngram"
    ] = option(
        "auto",
        "the kind that the drafter must be; ngram is suffix matching alone",
        "speculation",
    )
    speculative_num_draft_tokens: int | None = option(
        None,
        "fix the number of nodes in a draft tree, root included",
        "speculation",
        (1, MAX_TREE_NODES),
    )
    speculative_num_steps: int | None = option(
        None, "fix the depth of the draft model's tree", "speculation", (1, 31)
    )
    speculative_eagle_topk: int | None = option(
        None,
        "fix the number of branches expanded at each depth; 1 is a chain",
        "speculation",
        (1, 16),
    )
    speculative_dflash_block_size: int | None = option(
        None,
        "tokens in a DFlash block; also the default of --speculative-num-draft-tokens",
        "speculation",
        (2, 32),
    )
    speculative_token_map: str | None = option(
        None, "torch-saved list of the only tokens that an EAGLE or MTP head drafts", "speculation"
    )
    speculative_accept_threshold_single: float = option(
        1.0,
        "lossy below 1: accept any draft token at least this probable",
        "speculation",
        (1e-6, 1),
    )
    speculative_accept_threshold_acc: float = option(
        1.0,
        "lossy below 1: accept draft tokens that score within -log(X) of the target's choice",
        "speculation",
        (1e-6, 1),
    )
    link: Literal["auto", "cuda-ipc", "grpc"] = option(
        "auto", "how the workers share tensors; auto prefers cuda-ipc", "speculation"
    )

    host: str = option("127.0.0.1", "address that both public ports listen on", "api")
    port: int = option(8000, "HTTP port", "api", (1, 65535))
    grpc_port: int = option(50051, "gRPC port", "api", (1, 65535))
    served_model_name: str | None = option(
        None, "the model's names in the API: NAME,... (default: MODEL)", "api"
    )
    chat_template: str | None = option(None, "Jinja file that replaces the model's template", "api")
    chat_template_kwargs: str | None = option(
        None, "JSON object of default template variables", "api"
    )
    tool_call_parser: str = option(
        "auto", "the format of the model's tool calls; auto detects it from the template", "api"
    )
    reasoning_parser: str = option(
        "auto", "the format of the model's reasoning; auto detects it from the template", "api"
    )
    random_seed: int | None = option(
        None, "fixes the seeds that requests without one get, in turn", "api", (0, 2**64 - 1)
    )
    request_log: bool = option(True, "log a JSON line for each request", "api")
    otlp_traces_endpoint: str | None = option(
        None, "OpenTelemetry collector that gets each request's spans", "api"
    )

    gpu_memory_utilization: float = option(
        0.9,
        "fraction of the GPU's memory that both workers may use",
        "capacity",
        (0.001, 1),
    )
    kv_tokens: int | None = option(
        None,
        "tokens in the KV pool (default: from free memory)",
        "capacity",
        (2, 2**30),
    )
    page_size: int = option(16, "tokens in a KV page", "capacity", (1, 1024))
    max_running_requests: int | None = option(
        None,
        "requests decoded at once (default: up to 256 on a GPU, 32 on a CPU)",
        "capacity",
        (1, 1024),
    )
    state_snapshots: int | None = option(
        None,
        "snapshots of recurrent state in the prefix cache (default: from free memory)",
        "capacity",
        (0, 1024),
    )
    max_batch_tokens: int | None = option(
        None,
        "tokens in a batch, counting prompt chunks and draft tokens "
        "(default: up to 4096 on a GPU, 512 on a CPU)",
        "capacity",
        (8, 32768),
    )

    api_key_file: str | None = option(None, "file of API keys, one per line", "security")
    allow_no_api_key: bool = option(False, "listen beyond loopback without API keys", "security")
    allowed_origins: str | None = option(
        None, "origins whose web pages may call the HTTP API: ORIGIN,... or *", "security"
    )
    share_prefix_cache: bool = option(
        False,
        "let API keys share cached prompts, which lets one key's holder guess another's",
        "security",
    )
    tls_cert_file: str | None = option(
        None, "PEM certificate chain of both public ports", "security"
    )
    tls_key_file: str | None = option(None, "PEM private key of that certificate", "security")
    service_secret_file: str | None = option(
        None, "file with the secret that services share; needed beyond loopback", "security"
    )

    replicas: str | None = option(
        None, "the router's schedulers: HOST:PORT,... (default: --scheduler-address)", "services"
    )
    failover_seconds: float = option(
        60.0, "how long a request that lost its replica waits for another", "services", (0, 86400)
    )
    max_open_requests: int = option(
        4096, "API calls that a router keeps open at once; more are refused", "services", (1, 2**20)
    )
    max_queued_requests: int = option(
        4096,
        "requests that may wait in a replica's queue; more are refused",
        "services",
        (1, 2**20),
    )
    drain_seconds: float = option(
        60.0, "after SIGTERM, how long running requests may take to finish", "services", (0, 86400)
    )
    stall_seconds: float | None = option(
        None,
        "a round that takes this long counts as hung (default: 10 on a GPU, 120 on a CPU)",
        "services",
        (0.1, 86400),
    )
    state_dir: str | None = option(
        None, "folder that keeps a replica's weight updates after the command exits", "services"
    )
    router_socket: str | None = option(
        None, "unix:PATH at which the router also serves gRPC, without TLS", "services"
    )
    scheduler_address: str = option("127.0.0.1:50052", "the scheduler's gRPC address", "services")
    target_address: str = option("127.0.0.1:50053", "the target worker's gRPC address", "services")
    draft_address: str = option("127.0.0.1:50054", "the draft worker's gRPC address", "services")
    metrics_port: int | None = option(
        None,
        "HTTP port for the metrics of a replica, or of a service run alone",
        "services",
        (1, 65535),
    )

    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "the least serious messages that are logged", "debugging"
    )
    disable_overlap_schedule: bool = option(
        False, "plan each round only after the previous one has finished", "debugging"
    )
    disable_cuda_graph: bool = option(
        False, "launch kernels eagerly, without CUDA graphs", "debugging"
    )
    random_weights: bool = option(
        False, "read only config.json and use random weights, for timing", "debugging"
    )
    simulate_accept_length: int | None = option(
        None, "with --random-weights: emit this many tokens per round", "debugging", (1, 32)
    )

    def __post_init__(self) -> None:
        self._set("draft", self.draft or None)  # A manifest's --draft=$(DRAFT) may be empty.
        self._validate()
        self._apply_sglang_rules()

    def _validate(self) -> None:
        for spec in fields(self):
            check_option(spec, flag(spec.name), getattr(self, spec.name))
        if self.simulate_accept_length and not self.random_weights:
            raise SetupError("--simulate-accept-length gives wrong text; it needs --random-weights")

    def _apply_sglang_rules(self) -> None:
        """Interpret the speculative flags as SGLang does, where some sizes override others.

        An explicit --speculative-algorithm is what marks a command line as written for SGLang.
        """
        names_model = self.draft == self.model and self.draft_revision in (None, self.revision)
        if self.speculative_algorithm in ("eagle", "mtp") and (names_model or not self.draft):
            self._set("speculative_algorithm", "mtp")  # Both then mean the model's own head.
            self._set("draft", None)
        algorithm, steps = self.speculative_algorithm, self.speculative_num_steps
        named = f"--speculative-algorithm {algorithm.upper()}"
        if algorithm == "ngram":
            if self.draft or self.no_suffix:
                raise SetupError(f"{named} is suffix matching alone; omit --draft and --no-suffix")
        elif algorithm not in ("auto", "mtp") and not self.draft:
            raise SetupError(f"{named} needs --speculative-draft-model-path")
        elif algorithm in ("dflash", "dflash2", "dspark"):
            # For these SGLang counts forward passes, not depth, and a whole block takes one pass.
            self._set("speculative_num_steps", None)
        elif algorithm != "auto" and steps and self.speculative_eagle_topk == 1:
            self._set("speculative_num_draft_tokens", steps + 1)
        if not self.speculative_num_draft_tokens:
            self._set("speculative_num_draft_tokens", self.speculative_dflash_block_size)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @property
    def fixes_tree_shape(self) -> bool:
        """Whether a flag fixes the draft tree's node count, depth or branching."""
        sizes = self.speculative_num_steps, self.speculative_eagle_topk
        return any((self.speculative_num_draft_tokens, *sizes))

    @property
    def speculates(self) -> bool:
        """Whether the replica has a draft worker.

        Only the target worker can tell whether that has a draft model: see `Replica.drafter`.
        """
        return self.speculation != "off"

    @property
    def names_drafter(self) -> bool:
        """Whether a flag chooses the drafter. If none does, MODEL's own head is tried."""
        return self.draft is not None or self.speculative_algorithm != "auto"

    @property
    def draft_source(self) -> tuple[str, str | None]:
        """The name and revision of the checkpoint that would hold the draft model."""
        return (self.draft, self.draft_revision) if self.draft else (self.model, self.revision)

    @property
    def draft_name(self) -> str:
        """What messages call that checkpoint."""
        return f"drafter {self.draft!r}" if self.draft else f"model {self.model!r}"

    def can_draft(self, has_draft_model: bool) -> bool:
        """Whether the draft worker has anything to draft with."""
        return self.speculates and (has_draft_model or not self.no_suffix)

    @property
    def lossy(self) -> bool:
        """Whether the target may accept draft tokens that it would not have chosen itself."""
        thresholds = self.speculative_accept_threshold_single, self.speculative_accept_threshold_acc
        return self.speculates and min(thresholds) < 1

    @property
    def model_name(self) -> str:
        """The model's name in the APIs and in metrics."""
        return self.model_names[0]

    @property
    def model_names(self) -> list[str]:
        """Every name that a request may give the model."""
        names = (name.strip() for name in (self.served_model_name or "").split(","))
        return list(dict.fromkeys(filter(None, names))) or [self.model]


# Every field except `model`, which is a positional argument.
OPTIONS = [spec for spec in fields(Config) if spec.default is not MISSING]


def command_line(config: Config) -> list[str]:
    """Return the command-line arguments that parse back to `config`."""
    args = [f"--model-path={config.model}"]
    for spec in OPTIONS:
        value = getattr(config, spec.name)
        if value == spec.default:
            continue
        if isinstance(value, bool):
            args.append(flag(spec.name if value else f"no_{spec.name}"))
        else:
            args.append(f"{flag(spec.name)}={value}")
    return args
