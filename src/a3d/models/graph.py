"""A user's own module as a list of PyTorch's tensor operations, so that its file loads without its code or a pickle."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from a3d.core.classifier import scores_of
from a3d.core.errors import InputError
from a3d.runtime.files import Record

_PLAIN = {name: getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "floordiv", "mod", "eq")}
_CONSTANTS = torch.dtype | torch.layout | torch.memory_format


class _Scoring(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        return scores_of(self.module(images))


def exported(module: nn.Module, shape: tuple[int, ...]) -> tuple[dict[str, Tensor], Record]:
    """The tensors and the steps of a pass in eval mode, for any number of images of this CHW shape."""
    copied = _Scoring(copy.deepcopy(module)).cpu().to(memory_format=torch.contiguous_format).eval()
    program = torch.export.export(copied, (torch.zeros(2, *shape),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    *held, given = program.graph_signature.input_specs
    tensors = {spec.arg.name: (program.state_dict | program.constants)[str(spec.target)] for spec in held}
    calls = [node for node in program.graph.nodes if node.op == "call_function" and "_assert" not in str(node.target)]
    steps = [[node.name, _name(node.target), _plain(node.args), _plain(node.kwargs)] for node in calls]
    return tensors, {"input": given.arg.name, "steps": steps, "output": program.graph.output_node().args[0][-1].name}


def _name(target: Any) -> str:
    _function(name := target.__name__)
    return name


def _function(name: str) -> Any:
    """Only arithmetic, and PyTorch's own operations on tensors."""
    if name in _PLAIN:
        return _PLAIN[name]
    packet, _, overload = name.partition(".")
    function = getattr(getattr(torch.ops.aten, packet), overload)
    native = torch.Tag.pt2_compliant_tag in function.tags
    if not native or packet in ("from_file", "_print"):
        raise InputError(f"A stored model may only compute on tensors, and this one calls {name}.")
    return function


def _plain(value: Any) -> Any:
    match value:
        case fx.Node():
            return {"node": value.name}
        case torch.device():
            return {"node": "device"}
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict():
            return {"named": {name: _plain(item) for name, item in value.items()}}
    return {"constant": str(value).removeprefix("torch.")} if isinstance(value, _CONSTANTS) else value


class Graph(nn.Module):
    """Runs the stored steps. It has only its eval mode."""

    def __init__(self, tensors: dict[str, Tensor], record: Record) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            if name.startswith("p_"):
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        graph = fx.Graph()
        nodes = {name: graph.get_attr(name) for name in tensors} | {record["input"]: graph.placeholder("images")}
        nodes["device"] = graph.call_function(getattr, (nodes[record["input"]], "device"))

        def live(value: Any) -> Any:
            match value:
                case {"node": name}:
                    return nodes[name]
                case {"named": named}:
                    return {name: live(item) for name, item in named.items()}
                case {"constant": name} if isinstance(constant := getattr(torch, name), _CONSTANTS):
                    return constant
            return [live(item) for item in value] if isinstance(value, list) else value

        for name, function, arguments, options in record["steps"]:
            nodes[name] = graph.call_function(_function(function), tuple(live(arguments)), live(options))
        graph.output(nodes[record["output"]])
        self._graph = graph

    def forward(self, images: Tensor) -> Tensor:
        return fx.Interpreter(self, graph=self._graph).run(images)  # No source is generated from the file's text.
