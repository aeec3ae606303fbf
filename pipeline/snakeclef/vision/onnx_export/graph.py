"""A network as an ONNX graph, which takes one view."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import opset20

from snakeclef.errors import RunError
from snakeclef.vision.inference.shared_pass import SharedPass

OPSET = 20  # the first with Gelu


@torch.no_grad()
def outputs_of(module: SharedPass, views: np.ndarray) -> dict[str, np.ndarray]:
    return {name: values.numpy() for name, values in module(torch.tensor(views)).items()}


@torch.no_grad()
def write_graph(module: SharedPass, view: np.ndarray, outputs: list[str], path: Path) -> None:
    """The weights go into `path`.data, which lets a graph pass 2 GB."""
    for layer in module.modules():
        if hasattr(layer, "fused_attn"):  # Its graph would also look for masked rows.
            layer.fused_attn = False  # type: ignore[assignment]
    try:
        with _quietly():  # The graph is checked by its results.
            program = torch.onnx.export(
                module, (torch.tensor(view[None]),), dynamo=True, opset_version=OPSET, verbose=False,
                input_names=["pixels"], output_names=outputs,
                custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
            )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise RunError(f"torch cannot write {path.parent.name} as ONNX ({cause}). Export it without --onnx.") from None
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # They hold the paths of this machine's source files.
    path.parent.mkdir(parents=True, exist_ok=True)
    program.save(path, external_data=True)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), ExitStack() as levels:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """torch has no translation of it. ONNX's TopK is stable."""
    count: Any = opset20.Constant(value_ints=[values.shape[dim]])
    return opset20.TopK(values, count, axis=dim, largest=descending)
