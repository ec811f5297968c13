"""Tracing a step once, and then running its compiled program without any of its Python.

Tracing a large model's step takes the host ten times as long as the chips take to run it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch_xla
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch_xla.utils.buffer_donor_context import alias_with_buffer_donor_config

_native = torch_xla._XLAC  # The calls here are those of torch-xla's own bridge to `torch.compile`.


class Replay:
    """A function of tensors that returns tensors, and may change those of `state` in place."""

    def __init__(self, step: Callable[..., Any], state: Callable[[], Sequence[Tensor]]) -> None:
        self._step = step
        self._state = state
        self._programs: dict[Any, _Program] = {}

    def __call__(self, *inputs: Any) -> Any:
        leaves, _ = tree_flatten(inputs)
        signature = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        tensors = [*self._state(), *(x for x in leaves if isinstance(x, Tensor))]
        if program := self._programs.get(signature):
            return program.run(program.arguments(tensors), tensors)
        program = _Program()
        self._programs[signature] = program
        arguments = program.trace(lambda: self._step(*inputs), tensors)
        results = program.run(arguments, tensors)
        # Whatever the trace left alive would later be computed from buffers that are now gone.
        _native._clear_pending_irs(str(torch_xla.device()))
        return results


class _Program:
    """One compiled step. `tensors` are always the state and then the inputs, in one order."""

    def trace(self, step: Callable[[], Any], tensors: list[Tensor]) -> list[Tensor]:
        """Compile `step`, and return the arguments that it would have run with."""
        torch_xla.sync(wait=True)
        _held = _sources(tensors)  # So that no other buffer gets one of their addresses.
        places = {address: n for n, address in enumerate(_native._get_tensors_handle(tensors))}
        layouts = _native._get_xla_sharding_specs(tensors)
        results, self._structure = tree_flatten(step())
        # The state that the step changed is an output of the program, before its results.
        pending = _native._check_tensor_need_materialization(tensors)
        self._changed = [place for place, is_pending in enumerate(pending) if is_pending]
        self._layouts = [layouts[place] for place in self._changed]
        outputs = [*(tensors[place] for place in self._changed), *results]
        # Each argument of the program is one of `tensors`, or else a constant of the trace.
        names, values = _sources(outputs)
        assert _native._get_seed_info_id() not in names, "a replay would repeat this step's noise"
        self._places = [places.get(address) for address in _native._get_tensors_handle(values)]
        self._constants = {n: values[n] for n, place in enumerate(self._places) if place is None}
        assert all(each.ndim == 0 for each in self._constants.values()), "state is undeclared"
        for place, value in zip(self._places, values, strict=True):
            if place is not None and pending[place]:  # Its new value may take its memory.
                _native._set_buffer_donation(value, True)
        with alias_with_buffer_donor_config():
            _native._get_graph_hash(outputs)  # The first call writes layouts into the graph.
            self._hash = _native._get_graph_hash(outputs)
            _native._xla_warm_up_cache(outputs, [])
        return values

    def arguments(self, tensors: list[Tensor]) -> list[Tensor]:
        pairs = enumerate(self._places)
        return [self._constants[n] if place is None else tensors[place] for n, place in pairs]

    def run(self, arguments: list[Tensor], tensors: list[Tensor]) -> Any:
        outputs = _native._run_cached_graph(self._hash, arguments)
        count = len(self._changed)
        if self._layouts:  # The first time only.
            assert self._layouts == _native._get_xla_sharding_specs(outputs[:count])
            self._layouts = []
        for place, output in zip(self._changed, outputs, strict=False):
            tensors[place].data = output  # `copy_` would leave another program to run.
        return tree_unflatten(outputs[count:], self._structure)


def _sources(tensors: list[Tensor]) -> tuple[list[int], list[Tensor]]:
    """Return the ids and the values of the buffers that these tensors are computed from."""
    return _native._get_tensors_xla_device_data_node(tensors)
