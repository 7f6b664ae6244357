"""Takes a worker's weights through an update, in one process."""

from unittest.mock import Mock

from longstride.rpc.tensors import tensor_parts
from longstride.v1.worker_pb2 import Done, WeightStep
from longstride.worker.updates.service import Updater


def streamed(tensors):
    return [WeightStep(tensor=p) for name, t in tensors.items() for p in tensor_parts(name, t)]


def update(weights, *steps):
    """Returns the refusal, if there is one."""
    updater, context = Updater(lambda work, _: work()), Mock()
    updater.weights = weights
    list(updater.Replace([*steps, WeightStep(end=Done()), WeightStep(commit=Done())], context))
    return context.abort.call_args and context.abort.call_args.args[1]
