"""A worker overrides the allocator settings that would break CUDA IPC."""

import os

import pytest

from longstride.worker.allocator import choose_shareable_allocator


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_worker_drops_only_the_allocator_settings_that_prevent_sharing(monkeypatch, name):
    asked = "backend:cudaMallocAsync,max_split_size_mb:64, expandable_segments: True"
    monkeypatch.setenv(name, asked)
    choose_shareable_allocator()
    assert os.environ[name] == "backend:native,max_split_size_mb:64, expandable_segments:False"
