"""A server links its workers by CUDA IPC, whichever allocator the environment asks for."""

import pytest

import longstride
from tests.support.serving_probes import FLOAT32_NEAR_TIE, GREEDY, metrics, shortfalls

ALLOCATORS = [
    ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
    ("PYTORCH_ALLOC_CONF", "expandable_segments:True"),
    ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "setting"), ALLOCATORS)
def test_cuda_ipc_whatever_the_allocator(tiny_checkpoints, monkeypatch, name, setting):
    monkeypatch.setenv(name, setting)
    folder, model = tiny_checkpoints
    settings = {"device": "cuda", "dtype": "float32", "kv_tokens": 1024, "max_batch_tokens": 64}
    settings |= {"max_running_requests": 4, "speculative_num_draft_tokens": 8}
    prompt = list(range(3, 20))
    with longstride.launch(folder / "target", draft=str(folder / "dflash"), **settings) as client:
        result = client.generate(prompt, max_tokens=40, timeout=120, **GREEDY)
        exported = metrics(client)
    assert shortfalls(model, prompt, result.token_ids).max() < FLOAT32_NEAR_TIE
    assert result.usage.speculation.drafted > 0
    assert (exported["link cuda-ipc"], exported["draft_faults_total"]) == (1, 0)
