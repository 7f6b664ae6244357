"""The one configuration. Every service receives all of it, and each field is an option."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from longstride.errors import SetupError

MAX_TREE_NODES = 256
MAX_STOP_TOKENS = 64
MAX_LOGIT_BIAS = 1024
MAX_LOGPROBS = 20


def option(
    default: Any,
    help: str,
    group: str,
    within: tuple[float, float] | None = None,
    aliases: tuple[str, ...] = (),
) -> Any:
    """A field with its help, its section in `--help`, its inclusive range and its other flags."""
    metadata = {"help": help, "group": group, "within": within, "aliases": aliases}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Config:
    model: str

    revision: str | None = option(None, "branch, tag or commit of the model", "model")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "auto is 16 bits on a GPU, and on a CPU where that pays; else float32", "model"
    )
    quantization: Literal["auto", "fp8"] = option(
        "auto", "fp8 rounds a 16-bit model as it loads, which changes its output", "model"
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N", "model")
    tp: int = option(
        1,
        "split the target over this many GPUs, from --device on",
        "model",
        (1, 64),
        aliases=("--tp-size", "--tensor-parallel-size"),
    )
    max_model_len: int | None = option(
        None,
        "context in tokens (default: the model's, or what memory holds)",
        "model",
        (2, 2**24),
        aliases=("--context-length",),
    )

    draft: str | None = option(
        None,
        "draft model: a Hugging Face name or a folder; its kind is detected",
        "speculation",
        aliases=("--speculative-draft-model-path", "--speculative-draft-model"),
    )
    draft_revision: str | None = option(
        None,
        "branch, tag or commit of the draft",
        "speculation",
        aliases=("--speculative-draft-model-revision",),
    )
    draft_quantization: Literal["auto", "fp8", "unquant"] = option(
        "auto",
        "fp8 rounds the drafter, which changes only acceptance; auto does so where that pays",
        "speculation",
        aliases=("--speculative-draft-model-quantization",),
    )
    draft_device: str | None = option(None, "the drafter's device, if another", "speculation")
    speculation: Literal["auto", "off"] = option("auto", "off starts no drafter", "speculation")
    no_suffix: bool = option(False, "use the draft model without suffix matching", "speculation")
    speculative_algorithm: Literal[
        "auto", "eagle", "eagle3", "dflash", "dspark", "standalone", "ngram"
    ] = option(
        "auto", "the kind that --draft must be; ngram is suffix matching alone", "speculation"
    )
    speculative_num_draft_tokens: int | None = option(
        None, "fix the nodes of a tree, root included", "speculation", (1, MAX_TREE_NODES)
    )
    speculative_num_steps: int | None = option(
        None, "fix the depth of the draft model's tree", "speculation", (1, 31)
    )
    speculative_eagle_topk: int | None = option(
        None, "fix the branches followed at each depth; 1 is a chain", "speculation", (1, 16)
    )
    speculative_dflash_block_size: int | None = option(
        None, "rows in a DFlash pass, and nodes of a tree unless fixed too", "speculation", (2, 32)
    )
    speculative_token_map: str | None = option(
        None, "torch-saved list of the only tokens that an EAGLE head drafts", "speculation"
    )
    speculative_accept_threshold_single: float = option(
        1.0, "lossy below 1: accept any node this probable", "speculation", (1e-6, 1)
    )
    speculative_accept_threshold_acc: float = option(
        1.0, "lossy below 1: accept nodes within -log(this) of the winner", "speculation", (1e-6, 1)
    )
    link: Literal["auto", "cuda-ipc", "grpc"] = option(
        "auto", "how the workers share tensors; auto prefers cuda-ipc", "speculation"
    )

    host: str = option("127.0.0.1", "address that both public ports listen on", "api")
    port: int = option(8000, "HTTP port", "api", (1, 65535))
    grpc_port: int = option(50051, "gRPC port", "api", (1, 65535))
    served_model_name: str | None = option(None, "the model's name in the API", "api")
    chat_template: str | None = option(None, "Jinja file that replaces the model's template", "api")
    chat_template_kwargs: str | None = option(
        None, "JSON object of default template variables", "api"
    )
    request_log: bool = option(True, "log a JSON line for each request", "api")

    gpu_memory_utilization: float = option(
        0.9,
        "share of the GPU's memory that both workers may use",
        "capacity",
        (0.001, 1),
        aliases=("--mem-fraction-static", "--mem-fraction"),
    )
    kv_tokens: int | None = option(
        None,
        "tokens in the KV pool (default: from free memory)",
        "capacity",
        (2, 2**30),
        aliases=("--max-total-tokens",),
    )
    page_size: int = option(16, "tokens in a KV page", "capacity", (1, 1024))
    max_running_requests: int | None = option(
        None,
        "requests decoded at once (default: up to 256 on a GPU, 32 on a CPU)",
        "capacity",
        (1, 1024),
        aliases=("--max-num-seqs",),
    )
    max_batch_tokens: int | None = option(
        None,
        "rows in a round (default: up to 4096 on a GPU, 512 on a CPU)",
        "capacity",
        (8, 32768),
        aliases=("--chunked-prefill-size", "--max-num-batched-tokens"),
    )

    api_key_file: str | None = option(None, "file of API keys, one a line", "security")
    allow_no_api_key: bool = option(False, "listen beyond loopback without API keys", "security")
    share_prefix_cache: bool = option(
        False, "let API keys share cached prompts, which lets each guess the others'", "security"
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
        4096, "calls that a router holds at once; more are refused", "services", (1, 2**20)
    )
    max_queued_requests: int = option(
        4096, "requests that may wait in a replica; more are refused", "services", (1, 2**20)
    )
    drain_seconds: float = option(
        60.0, "after SIGTERM, how long running requests may go on", "services", (0, 86400)
    )
    stall_seconds: float | None = option(
        None,
        "a round this long counts as frozen (default: 10 on a GPU, 120 on a CPU)",
        "services",
        (0.1, 86400),
    )
    state_dir: str | None = option(
        None, "folder in which a replica's weight updates outlast the command", "services"
    )
    router_socket: str | None = option(
        None, "unix:PATH at which the router also serves gRPC, without TLS", "services"
    )
    scheduler_address: str = option("127.0.0.1:50052", "the scheduler's gRPC address", "services")
    target_address: str = option("127.0.0.1:50053", "the target worker's gRPC address", "services")
    draft_address: str = option("127.0.0.1:50054", "the draft worker's gRPC address", "services")
    metrics_port: int | None = option(
        None, "HTTP port for the metrics of a replica or a lone service", "services", (1, 65535)
    )

    trust_remote_code: bool = option(False, "no effect: a model's code never runs", "compatibility")
    attention_backend: str | None = option(None, "no effect: there is one kernel", "compatibility")
    cuda_graph_max_bs: int | None = option(
        None, "no effect: every batch has a graph", "compatibility", (1, 65536)
    )

    disable_overlap_schedule: bool = option(False, "keep one round in flight", "debugging")
    disable_cuda_graph: bool = option(False, "launch every kernel from Python", "debugging")
    random_weights: bool = option(
        False, "read only config.json and use random weights, for timing", "debugging"
    )
    simulate_accept_length: int | None = option(
        None, "with --random-weights: emit this many tokens a round", "debugging", (1, 32)
    )

    def __post_init__(self) -> None:
        self._set("speculative_algorithm", str(self.speculative_algorithm).lower())
        self._set("draft", self.draft or None)  # A manifest's --draft=$(DRAFT) may be empty.
        for spec in fields(self):
            value, flag = getattr(self, spec.name), "--" + spec.name.replace("_", "-")
            within = spec.metadata.get("within")
            if within and value is not None and not within[0] <= value <= within[1]:
                raise SetupError(f"{flag} must be from {within[0]} to {within[1]}, not {value}")
            if get_origin(spec.type) is Literal and value not in get_args(spec.type):
                choices = ", ".join(get_args(spec.type))
                raise SetupError(f"{flag} must be one of {choices}, not {value!r}")
        if self.simulate_accept_length and not self.random_weights:
            raise SetupError("--simulate-accept-length gives wrong text; it needs --random-weights")
        self._read_as_sglang()

    def _read_as_sglang(self) -> None:
        """Naming the algorithm marks an SGLang command line, where some sizes overrule others."""
        algorithm, steps = self.speculative_algorithm, self.speculative_num_steps
        named = f"--speculative-algorithm {algorithm.upper()}"
        if algorithm == "ngram":
            if self.draft or self.no_suffix:
                raise SetupError(f"{named} is suffix matching alone; omit --draft and --no-suffix")
        elif algorithm != "auto" and not self.draft:
            raise SetupError(f"{named} needs --speculative-draft-model-path")
        elif algorithm in ("dflash", "dspark"):
            self._set("speculative_num_steps", None)  # It counts passes there, and a block is one.
        elif algorithm != "auto" and steps and self.speculative_eagle_topk == 1:
            self._set("speculative_num_draft_tokens", steps + 1)
        if not self.speculative_num_draft_tokens:
            self._set("speculative_num_draft_tokens", self.speculative_dflash_block_size)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @property
    def pins_a_size(self) -> bool:
        sizes = self.speculative_num_steps, self.speculative_eagle_topk
        return any((self.speculative_num_draft_tokens, *sizes))

    @property
    def speculates(self) -> bool:
        """Whether the replica has a draft worker."""
        return self.speculation != "off" and (self.draft is not None or not self.no_suffix)

    @property
    def lossy(self) -> bool:
        """Whether drafts can be accepted that the target would not have chosen."""
        thresholds = self.speculative_accept_threshold_single, self.speculative_accept_threshold_acc
        return self.speculates and min(thresholds) < 1

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model


OPTIONS = [spec for spec in fields(Config) if spec.default is not MISSING]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def command_line(config: Config) -> list[str]:
    """The arguments that parse to `config`."""
    words = [f"--model-path={config.model}"]
    for spec in OPTIONS:
        value = getattr(config, spec.name)
        if value == spec.default:
            continue
        if isinstance(value, bool):
            words.append(flag(spec.name if value else f"no_{spec.name}"))
        else:
            words.append(f"{flag(spec.name)}={value}")
    return words
