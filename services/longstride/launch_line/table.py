"""What becomes of each of vLLM's and SGLang's flags: it is followed, noted or refused.

A field of Config needs an entry only for another name or another form of value. A flag that would
change the output or the security of the server is followed or refused, never noted.
"""

from longstride.config import MAX_LOGPROBS
from longstride.launch_line.rules import (
    DEFAULT,
    Chain,
    Followed,
    Keys,
    Merged,
    Noted,
    Refused,
    Rule,
    by_name,
    sets,
    switch,
)
from longstride.launch_line.values import read_comma_separated, read_texts

_KERNELS = Noted("kernels are chosen for the device")
_CUDA_GRAPHS = Noted("CUDA graphs are planned at start-up, and nothing needs torch.compile")
_CHUNKED = Noted("prefill is always chunked, by --max-batch-tokens")
_SCHEDULER = Noted("the scheduler shares each batch among the calls, and has no such setting")
_STATES = Noted("recurrent states are planned at start-up; --state-snapshots sizes their cache")
_SUFFIX = Noted("suffix matching has no settings")
_DRAFTER = Noted("it would change only how the drafter runs")
_TEXT_ONLY = Noted("only text is served, and no vision encoder is loaded")
_EXPERTS = Noted("--tp splits every expert over the GPUs")
_ONE_MACHINE = Noted("the services are processes on this machine")
_LOADER = Noted("config.json and the weights are read in transformers' format")
_NO_CODE = Noted("a model's code never runs")
_LOG = Noted("the log has one line for each request, and never holds a prompt")
_PREFIX_CACHE = Noted("the prefix cache is always on, and stays on the device")
_GRAMMARS = Noted("llguidance enforces every grammar")
_USAGE = Noted("usage always counts the cached tokens")

_OWN_TOKENIZER = Refused("MODEL's own tokenizer is used; put another in a copy of its folder")
_REPLICAS = Refused("use --tp, or run several `longstride replica` behind `longstride router`")
_SAMPLING = Refused("send sampling settings in requests, or edit MODEL's generation_config.json")
_NO_CACHE_SWITCH = Refused(
    "the prefix cache is always on; omit the flag, and give a request that must share nothing "
    "a random cache_salt"
)
_COLOCATED = Refused("omit it: each replica does both prefill and decode")
_NO_LORA = Refused("merge the adapter into the weights, and serve the result")
_NO_PLUGINS = Refused("no plugin is loaded; formats and APIs are added in the source")
_GENERATION_ONLY = Refused("only text generation is served; keep another server for the rest")
_PROXY = Refused("do that in a proxy in front of the server")
_CORS = Refused("CORS has one setting, --allowed-origins; pages send an API key, not cookies")

_ALGORITHM = Rule(
    Followed("speculative_algorithm"),
    by_name(
        {
            "nextn qwen3_next_mtp qwen3_5_mtp": sets(speculative_algorithm="mtp"),
            "draft_model": sets(speculative_algorithm="standalone"),
            "suffix": sets(speculative_algorithm="ngram"),
        }
    ),
)
_DRAFT = Rule(Followed("draft"), by_name({"ngram [ngram]": sets(speculative_algorithm="ngram")}))

_SPECULATIVE_CONFIG_KEYS = {
    "method": _ALGORITHM,
    "model": _DRAFT,
    "revision": Rule(Followed("draft_revision")),
    "quantization": Rule(Followed("draft_quantization")),
    "num_speculative_tokens": Rule(Chain()),
    "prompt_lookup_min prompt_lookup_max suffix_decoding_max_tree_depth "
    "suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor "
    "suffix_decoding_min_token_prob": Rule(_SUFFIX),
    "draft_tensor_parallel_size max_model_len enforce_eager attention_backend moe_backend "
    "kv_cache_dtype disable_padded_drafter_batch use_local_argmax_reduction "
    "draft_sample_method": Rule(_DRAFTER),
    "disable_by_batch_size num_speculative_tokens_per_batch_size": Rule(
        Noted("without num_speculative_tokens, the size of a draft follows the load")
    ),
    "rejection_sample_method": Rule(
        Noted("verification keeps the model's own distribution"),
        {"synthetic": Refused("use --random-weights with --simulate-accept-length")},
    ),
    "parallel_drafting": switch(Refused("parallel EAGLE is not served; use a DFlash drafter")),
}

_MODEL = {
    "--model --model-path": Rule(Followed("model")),
    "--dtype": Rule(
        Followed("dtype"),
        by_name(
            {
                "half fp16 torch.float16": sets(dtype="float16"),
                "bf16 torch.bfloat16": sets(dtype="bfloat16"),
                "float fp32 torch.float32": sets(dtype="float32"),
            }
        ),
    ),
    "--quantization -q": Rule(
        Refused("serve a 16-bit or an FP8 checkpoint, or use --quantization fp8"),
        by_name(
            {
                "auto fp8": Followed("quantization"),
                "none": sets(quantization="auto"),
                "compressed-tensors": Noted("the format is read from config.json"),
            }
        ),
    ),
    "--max-model-len --context-length --context-len": Rule(
        Followed("max_model_len"), by_name({"auto -1": sets(max_model_len=None)})
    ),
    "--hf-overrides --json-model-override-args": Rule(Merged("hf_overrides")),
    "--rope-scaling": Rule(Merged("hf_overrides", "rope_scaling")),
    "--rope-theta": Rule(Merged("hf_overrides", "rope_theta")),
    "--load-format": Rule(
        Refused("omit it, and serve a checkpoint in transformers' format"),
        by_name(
            {
                "auto hf safetensors fastsafetensors runai_streamer mistral": _LOADER,
                "dummy": sets(random_weights=True),
            }
        ),
    ),
    "--config-format --safetensors-load-strategy --model-loader-extra-config": Rule(_LOADER),
    "--trust-remote-code --trust-remote": switch(_NO_CODE),
    "--code-revision": Rule(_NO_CODE),
    "--model-impl": Rule(
        Refused("omit it: only the built-in families are served"),
        by_name({"auto vllm sglang": DEFAULT}),
    ),
    "--tokenizer --tokenizer-path --tokenizer-revision": Rule(_OWN_TOKENIZER),
    "--tokenizer-mode": Rule(
        Refused("omit it: prompts are built from MODEL's tokenizer.json and chat template"),
        by_name({"auto hf": DEFAULT}),
    ),
    "--skip-tokenizer-init": switch(Refused("omit it: a prompt may be token ids without it")),
    "--hf-config-path": Rule(Refused("use --hf-overrides")),
    "--hf-token": Rule(Refused("set HF_TOKEN")),
    "--disable-sliding-window": switch(Refused("set sliding_window to null in --hf-overrides")),
    "--enable-fp32-lm-head": switch(Refused("omit it, or use --dtype float32")),
    "--task --runner --convert": Rule(_GENERATION_ONLY, by_name({"auto generate none": DEFAULT})),
    "--is-embedding": switch(_GENERATION_ONLY),
    "--enable-lora": switch(_NO_LORA),
    "--lora-modules --lora-paths --max-loras --max-lora-rank": Rule(_NO_LORA, nargs="+"),
    "--language-model-only --disable-multimodal --skip-mm-profiling "
    "--disable-mm-preprocessor-cache": switch(_TEXT_ONLY, _TEXT_ONLY),
    "--enable-multimodal": switch(_GENERATION_ONLY),
    "--limit-mm-per-prompt --mm-encoder-tp-mode --mm-processor-cache-type --mm-processor-cache-gb "
    "--mm-processor-kwargs --media-io-kwargs --mm-attention-backend "
    "--allowed-local-media-path": Rule(_TEXT_ONLY),
}

_SPECULATION = {
    "--speculative-config -sc": Rule(Keys(by_name(_SPECULATIVE_CONFIG_KEYS))),
    "--speculative-algorithm --speculative-algo --spec-method": _ALGORITHM,
    "--speculative-draft-model-path --speculative-draft-model --speculative-draft "
    "--speculative-model --spec-model": _DRAFT,
    "--speculative-draft-model-revision": Rule(Followed("draft_revision")),
    "--speculative-draft-model-quantization": Rule(Followed("draft_quantization")),
    "--num-speculative-tokens --spec-tokens": Rule(Chain()),
    "--speculative-draft-attention-backend --speculative-attention-mode "
    "--speculative-moe-runner-backend --speculative-draft-kv-cache-dtype "
    "--speculative-draft-window-size --speculative-draft-tensor-parallel-size": Rule(_DRAFTER),
    "--speculative-dspark-block-size": Rule(
        Refused("omit it, or use --speculative-num-draft-tokens")
    ),
    "--speculative-adaptive": switch(Noted("a draft's size follows the load unless it is fixed")),
    "--ngram-prompt-lookup-min --ngram-prompt-lookup-max --speculative-ngram-min-bfs-breadth "
    "--speculative-ngram-max-bfs-breadth --speculative-ngram-match-type "
    "--speculative-ngram-max-trie-depth --speculative-ngram-capacity": Rule(_SUFFIX),
}

_DEVICES = {
    "--tensor-parallel-size --tensor-parallel --tp-size -tp": Rule(Followed("tp")),
    "--data-parallel-size --dp-size --dp -dp --pipeline-parallel-size --pp-size --pp -pp "
    "--decode-context-parallel-size -dcp --nnodes": Rule(_REPLICAS, {"1": DEFAULT}),
    "--node-rank": Rule(_REPLICAS, {"0": DEFAULT}),
    "--enable-dp-attention": switch(_REPLICAS),
    "--disaggregation-mode": Rule(_COLOCATED, {"null": DEFAULT}),
    "--kv-transfer-config": Rule(_COLOCATED),
    "--enable-expert-parallel -ep --enable-ep-moe": switch(_EXPERTS),
    "--expert-parallel-size --ep-size --ep": Rule(_EXPERTS),
    "--distributed-executor-backend --dist-init-addr --nccl-port --dist-timeout": Rule(
        _ONE_MACHINE
    ),
    "--disable-frontend-multiprocessing": switch(_ONE_MACHINE),
    "--worker-extension-cls": Rule(Refused("omit it, and use `longstride update-weights`")),
    "--base-gpu-id": Rule(Refused("use --device cuda:N"), {"0": DEFAULT}),
    "--enforce-eager": switch(sets(disable_cuda_graph=True), sets(disable_cuda_graph=False)),
    "--async-scheduling": switch(
        sets(disable_overlap_schedule=False), sets(disable_overlap_schedule=True)
    ),
    "--attention-backend --prefill-attention-backend --decode-attention-backend --attention-config "
    "--sampling-backend --moe-backend --moe-runner-backend --linear-backend --mamba-backend "
    "--gdn-prefill-backend --linear-attn-backend --linear-attn-prefill-backend "
    "--linear-attn-decode-backend --fp8-gemm-backend --performance-mode": Rule(_KERNELS),
    "--disable-custom-all-reduce --enable-flashinfer-allreduce-fusion --enable-flashinfer-autotune "
    "--disable-flashinfer-autotune --disable-cascade-attn --enable-p2p-check --enable-symm-mem "
    "--disable-shared-experts-fusion": switch(_KERNELS, _KERNELS),
    "--cuda-graph-max-bs --cuda-graph-max-bs-decode --cuda-graph-max-bs-prefill "
    "--cuda-graph-backend-prefill --max-cudagraph-capture-size --max-seq-len-to-capture "
    "--compilation-config -cc --optimization-level -O --torch-compile-max-bs": Rule(_CUDA_GRAPHS),
    "--cuda-graph-bs --cuda-graph-bs-decode --cuda-graph-sizes --cudagraph-capture-sizes": Rule(
        _CUDA_GRAPHS, nargs="+"
    ),
    "--enable-torch-compile --disable-piecewise-cuda-graph --disable-prefill-cuda-graph "
    "--disable-cuda-graph-padding -O0 -O1 -O2 -O3": switch(_CUDA_GRAPHS),
    "--skip-server-warmup": switch(Noted("the workers warm up before the server is ready")),
    "--sleep-on-idle": switch(Noted("an idle server does not spin")),
    "--enable-deterministic-inference": switch(
        Refused("omit it; --dtype float32 gives the most repeatable output")
    ),
    "--enable-sleep-mode --enable-memory-saver": switch(
        Refused("memory is held until the server stops; `longstride update-weights` needs no sleep")
    ),
}

_CAPACITY = {
    "--gpu-memory-util --mem-fraction-static --mem-fraction --mem-frac": Rule(
        Followed("gpu_memory_utilization")
    ),
    "--max-total-tokens": Rule(Followed("kv_tokens")),
    "--kv-cache-memory-bytes --kv-cache-memory --num-gpu-blocks-override": Rule(
        Refused("use --kv-tokens")
    ),
    "--block-size": Rule(Followed("page_size")),
    "--max-num-seqs": Rule(Followed("max_running_requests")),
    "--max-num-queued-reqs": Rule(Followed("max_queued_requests")),
    "--max-num-batched-tokens --chunked-prefill-size": Rule(
        Followed("max_batch_tokens"), {"-1": _CHUNKED}
    ),
    "--enable-chunked-prefill --enable-mixed-chunk": switch(_CHUNKED, _CHUNKED),
    "--max-prefill-tokens --long-prefill-token-threshold": Rule(_CHUNKED),
    "--scheduling-policy --schedule-policy --schedule-conservativeness --num-scheduler-steps "
    "--num-continuous-decode-steps --scheduler-recv-interval": Rule(_SCHEDULER),
    "--enable-priority-scheduling": switch(Noted("priority always orders one key's requests")),
    "--kv-cache-dtype": Rule(
        Refused("the KV cache has the model's --dtype; omit it, and lower --max-model-len to fit"),
        by_name({"auto bf16 bfloat16": Noted("the KV cache has the model's --dtype")}),
    ),
    "--mamba-ssm-dtype --mamba-ssm-cache-dtype --mamba-cache-dtype": Rule(
        Refused("omit it: the recurrent state is always float32"),
        by_name({"auto float32": DEFAULT}),
    ),
    "--mamba-cache-mode --mamba-block-size --mamba-scheduler-strategy --mamba-radix-cache-strategy "
    "--mamba-track-interval --mamba-full-memory-ratio --max-mamba-cache-size": Rule(_STATES),
    "--enable-linear-replayssm-spec --disable-hybrid-kv-cache-manager": switch(_STATES, _STATES),
    "--enable-prefix-caching": switch(_PREFIX_CACHE, _NO_CACHE_SWITCH),
    "--disable-radix-cache --disable-radix": switch(_NO_CACHE_SWITCH),
    "--enable-hierarchical-cache": switch(_PREFIX_CACHE),
    "--hicache-ratio --hicache-size --prefix-caching-hash-algo": Rule(_PREFIX_CACHE),
    "--swap-space": Rule(Noted("a retracted request resumes from the prefix cache")),
    "--cpu-offload-gb": Rule(Refused("use --quantization fp8 or --tp"), {"0": DEFAULT}),
}

_API = {
    "--served-model-name": Rule(Followed("served_model_name", read_comma_separated), nargs="+"),
    "--seed": Rule(Followed("random_seed")),
    "--chat-template-kwargs --default-chat-template-kwargs": Rule(Merged("chat_template_kwargs")),
    "--chat-template-content-format": Rule(
        Refused("omit it: a template gets each message's content as a string"),
        by_name({"auto string": DEFAULT}),
    ),
    "--enable-auto-tool-choice": switch(Noted("tool calls are always parsed")),
    "--enable-reasoning": switch(Noted("reasoning is always parsed")),
    "--tool-parser-plugin --reasoning-parser-plugin --logits-processors": Rule(
        _NO_PLUGINS, nargs="+"
    ),
    "--enable-custom-logit-processor": switch(Refused("use logit_bias or a grammar")),
    "--guided-decoding-backend --grammar-backend": Rule(_GRAMMARS),
    "--structured-outputs-config": Rule(
        Keys(
            {
                "backend": Rule(_GRAMMARS),
                "reasoning_parser": Rule(Followed("reasoning_parser")),
            }
        )
    ),
    "--generation-config --sampling-defaults": Rule(_SAMPLING, by_name({"auto model": DEFAULT})),
    "--override-generation-config --preferred-sampling-params": Rule(_SAMPLING),
    "--max-logprobs": Rule(
        Refused(f"omit it: the limit is {MAX_LOGPROBS}"), {str(MAX_LOGPROBS): DEFAULT}
    ),
    "--logprobs-mode": Rule(
        Refused("omit it: log-probabilities are the model's, before temperature and filters"),
        {"raw_logprobs": DEFAULT},
    ),
    "--return-tokens-as-token-ids": switch(Refused("send return_token_ids in requests")),
    "--enable-force-include-usage": switch(Refused("send stream_options.include_usage")),
    "--allow-auto-truncate": switch(Refused("omit it, and shorten prompts in the client")),
    "--enable-prompt-tokens-details --enable-cache-report": switch(_USAGE, _USAGE),
    "--enable-request-id-headers": switch(Noted("every response has its request's id")),
    "--disable-fastapi-docs": switch(Noted("no documentation page is served")),
    "--stream-interval": Rule(Noted("each round's tokens are streamed together")),
    "--api-server-count --tokenizer-worker-num": Rule(
        Noted("one router runs; `longstride router` starts more")
    ),
    "--root-path --fastapi-root-path --middleware --uds": Rule(_PROXY),
}

_SECURITY = {
    # Not a field of Config, which reaches every child's command line: see supervisor/api_keys.py.
    "--api-key": Rule(Followed("api_key", read_texts), nargs="+"),
    "--admin-api-key": Rule(
        Refused("only the scheduler has admin calls; guard it with --service-secret-file")
    ),
    "--ssl-certfile": Rule(Followed("tls_cert_file")),
    "--ssl-keyfile": Rule(Followed("tls_key_file")),
    "--ssl-keyfile-password": Rule(Refused("give --tls-key-file a key without a passphrase")),
    "--ssl-ca-certs --ssl-ciphers": Rule(_PROXY),
    "--ssl-cert-reqs": Rule(_PROXY, {"0": DEFAULT}),
    "--enable-ssl-refresh": switch(Refused("restart the server to change its certificate")),
    "--allowed-origins": Rule(Followed("allowed_origins", read_comma_separated)),
    "--allowed-methods --allowed-headers": Rule(_CORS, {'["*"]': DEFAULT}),
    "--allow-credentials": switch(_CORS),
}

_OPERATIONS = {
    "--log-level": Rule(
        Followed("log_level"),
        {"warn": sets(log_level="warning"), "critical": sets(log_level="error")},
    ),
    "--enable-log-requests --log-requests": switch(sets(request_log=True), sets(request_log=False)),
    "--disable-log-requests --disable-uvicorn-access-log": switch(
        sets(request_log=False), sets(request_log=True)
    ),
    "--uvicorn-log-level --log-level-http --log-requests-level --max-log-len --decode-log-interval "
    "--disable-access-log-for-endpoints": Rule(_LOG),
    "--disable-log-stats --enable-log-outputs --show-time-cost": switch(_LOG, _LOG),
    "--enable-metrics --enable-metrics-for-all-schedulers": switch(
        Noted("/metrics is always served")
    ),
    "--enable-trace": switch(Noted("--otlp-traces-endpoint alone turns tracing on")),
    "--collect-detailed-traces": Rule(Noted("a trace has spans for queue, prefill and decode")),
    "--shutdown-timeout": Rule(Followed("drain_seconds")),
    "--watchdog-timeout": Rule(Noted("a round that takes --stall-seconds restarts the replica")),
}

GROUPS = (_MODEL, _SPECULATION, _DEVICES, _CAPACITY, _API, _SECURITY, _OPERATIONS)
PEER_FLAGS: dict[str, Rule] = {
    name: rule for group in GROUPS for name, rule in by_name(group).items()
}
