import copy
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.kernels import interpreter as kernel_process
from tests.kernels.interpreter import dump, launch, load, tensors

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def interpreter():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), kernel_process.start) as pool:
        yield pool


@pytest.fixture
def run_kernel(device, request):
    """Runs a launcher in the interpreter or on the GPU, and copies its writes back to `args`."""

    def run(launcher, *args):
        data = dump((launcher, args))
        if device == "cuda":
            data = launch(data, device)
        else:
            data = request.getfixturevalue("interpreter").submit(launch, data).result()
        result, changed = load(data)
        for old, new in zip(tensors(args), tensors(changed), strict=True):
            old.untyped_storage().copy_(new.untyped_storage())
        return result

    return run


@pytest.fixture
def compare(run_kernel):
    """Calls an operation's kernel, and checks its result and arguments against the reference's.

    `defined(result, *args)` picks what to check, where the operation leaves the rest undefined.
    """

    def call(operation, *args, defined=lambda *everything: everything):
        copies = copy.deepcopy(args)
        expected = defined(operation.reference(*copies), *copies)
        result = run_kernel(operation.kernel, *args)
        for got, wanted in zip(tensors(defined(result, *args)), tensors(expected), strict=True):
            tolerance = TOLERANCES.get(wanted.dtype, 0)
            torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)
        return result

    return call
