"""Plain values as JSON. What JSON lacks becomes an object with one key, its tag. Nothing is pickled."""

from __future__ import annotations

import argparse
import base64
import collections
import enum
import math
import pathlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from core._checkpoint.tensors import dtype_name, dtype_named
from core._checkpoint.weights import materialise
from core._contracts.errors import CoreError
from core._utils.seeds import GENERATOR_TYPES

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict, "counter": collections.Counter}
_NAMESPACES: dict[str, Any] = {"arguments": argparse.Namespace, "namespace": types.SimpleNamespace}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)} | {"": None}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS | _NAMESPACES).items()}


def encode(value: Any, where: str, store: Callable[[str, Tensor], str]) -> Any:
    """Turn a value into JSON.

    `store` takes a tensor and returns its key. `where` names the value in keys and errors.
    """

    def items(values: Any) -> list[Any]:
        return [encode(each, f"{where}/{at}", store) for at, each in enumerate(values)]

    def pairs(mapping: Mapping[Any, Any]) -> list[Any]:
        return [[encode(key, where, store), encode(each, f"{where}/{key}", store)] for key, each in mapping.items()]

    kind = type(value)
    if isinstance(value, Tensor):
        return _encode_tensor(value, where, store)
    if (
        isinstance(value, numpy.ndarray | numpy.generic)
        and value.dtype.kind in "biufcSUmM"
        and not hasattr(value, "mask")
    ):
        data = torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy())
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"numpy": [value.dtype.str, shape, store(where, data)]}
    if value is None or kind in (bool, int) or (isinstance(value, str) and not isinstance(value, enum.Enum)):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return items(value)
    if tag := _TAGS.get(kind):
        return {tag: items(value) if tag in _SEQUENCES else pairs(value if tag in _MAPPINGS else vars(value))}
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return {"defaultdict": [getattr(value.default_factory, "__name__", ""), pairs(value)]}
    if kind is collections.deque:
        return {"deque": [value.maxlen, items(value)]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is complex:
        return {"complex": items([value.real, value.imag])}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is torch.dtype:
        return {"dtype": dtype_name(value)}
    if kind is torch.device or isinstance(value, pathlib.PurePath):
        return {"device" if kind is torch.device else "path": str(value)}
    cure = "Convert it to dicts, lists, numbers, strings and tensors, or give it state_dict and load_state_dict"
    if hasattr(value, "state_dict") or isinstance(value, GENERATOR_TYPES):
        cure = "Give it a name of its own, at the top of the state"
    raise CoreError(f"{where} is a {kind.__name__}, which cannot be stored without running code on loading. {cure}.")


def _encode_tensor(tensor: Tensor, where: str, store: Callable[[str, Tensor], str]) -> Any:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise CoreError(f"{where} has no values yet. Prepare its model, and run a lazy one once, before you save.")
    if tensor.is_sparse:
        tensor = tensor.detach().coalesce()
        return {"sparse": encode([tensor.indices(), tensor.values(), list(tensor.shape)], where, store)}
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise CoreError(f"{where} is not a dense or a sparse COO tensor, so it cannot be stored. Convert it to one.")
    return {"tensor" if tensor.device.type == "cpu" else "device_tensor": store(where, tensor)}


def tensor_keys(node: Any) -> Iterator[str]:
    """Find the keys of the tensors in an encoded value."""
    for tag, inner in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from (
            [inner] if tag in ("tensor", "device_tensor") else inner[2:] if tag == "numpy" else tensor_keys(inner)
        )


def decode(node: Any, fetch: Callable[[str, bool, Any], Any], like: Any = None) -> Any:
    """Rebuild a value from JSON.

    `fetch` gets a tensor's key, whether it was on a device, and its counterpart in `like`.
    """

    def items(nodes: list[Any]) -> list[Any]:
        likes = list(like) if isinstance(like, list | tuple) and len(like) == len(nodes) else [None] * len(nodes)
        return [decode(each, fetch, other) for each, other in zip(nodes, likes, strict=True)]

    def pairs(nodes: list[Any]) -> dict[Any, Any]:
        keyed = [(decode(key, fetch), each) for key, each in nodes]
        return {key: decode(each, fetch, like.get(key) if isinstance(like, dict) else None) for key, each in keyed}

    if not isinstance(node, dict):
        return items(node) if isinstance(node, list) else node
    ((tag, content),) = node.items()
    if tag in ("tensor", "device_tensor"):
        return fetch(content, tag != "tensor", like)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items(content))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](pairs(content))
    if tag in _NAMESPACES:
        return _NAMESPACES[tag](**pairs(content))
    if tag == "numpy":
        data = materialise(fetch(content[2], False, None)).numpy().tobytes()
        array = numpy.frombuffer(data, content[0]).copy() if data else numpy.zeros(content[1] or (), content[0])
        return array.reshape(())[()] if content[1] is None else array.reshape(content[1])
    if tag == "sparse":
        indices, values, shape = items(content)
        return torch.sparse_coo_tensor(
            materialise(indices), materialise(values), shape, check_invariants=True
        ).coalesce()
    simple: dict[str, Callable[[], Any]] = {
        "defaultdict": lambda: collections.defaultdict(_FACTORIES[content[0]], pairs(content[1])),
        "deque": lambda: collections.deque(items(content[1]), content[0]),
        "range": lambda: range(*content),
        "complex": lambda: complex(*items(content)),
        "float": lambda: float(content),
        "bytes": lambda: base64.b64decode(content),
        "dtype": lambda: dtype_named(content),
        "device": lambda: torch.device(content),
        "path": lambda: pathlib.Path(content),
    }
    return simple[tag]()
