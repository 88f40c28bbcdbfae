"""An algorithm's `test_logits` as an ONNX graph, so that its model is saved and loaded without the algorithm's code."""

import io
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from cdplugin.core.errors import UserError, first_line
from cdplugin.core.patches import import_onnxruntime

FinalLogits = Callable[[Tensor, Tensor], Tensor]  # from the last layer's outputs and its inputs
_INPUTS = ["logits", "features"]


@torch.no_grad()
def traced(final: nn.Module, head: nn.Linear) -> Tensor:
    """The graph's bytes. Refuses a function that the graph would not repeat, or whose rows depend on one another."""
    rng, graph = torch.Generator().manual_seed(0), io.BytesIO()
    trial = [torch.rand(7, n, generator=rng).to(head.weight.device) for n in (head.out_features, head.in_features)]
    expected = final(*trial)
    try:
        with warnings.catch_warnings(record=True, action="always") as doubts:
            axes = {name: [0] for name in _INPUTS}
            some = tuple(values[:3] for values in trial)
            torch.onnx.export(final, some, graph, input_names=_INPUTS, dynamic_axes=axes, dynamo=False)  # type: ignore[arg-type]
        for doubt in doubts:  # a value would be fixed at this trial's, which is harmless only for a literal
            if isinstance(doubt.message, torch.jit.TracerWarning) and "as constants" not in str(doubt.message):
                raise ValueError(str(doubt.message).partition(". ")[0])
        content = torch.frombuffer(bytearray(graph.getvalue()), dtype=torch.uint8)
        found = torch.cat(list(map(from_trace(content), *(values.split(1) for values in trial))))
    except Exception as error:  # the exporter and the runtime each have errors of their own
        raise UserError(
            f"test_logits is saved with the model, so it must be made of torch operations that ONNX has, with no "
            f"NumPy, len() or test of a tensor's values ({first_line(error)})."
        ) from None
    if not torch.allclose(found, expected, rtol=1e-3, atol=1e-3 * float(expected.nan_to_num(0, 0, 0).abs().max())):
        raise UserError("test_logits must give a row the same finite logits each time, whatever rows come with it.")
    return content


def from_trace(graph: Tensor) -> FinalLogits:
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # its errors are raised too
    session = runtime.InferenceSession(graph.numpy().tobytes(), options, providers=["CPUExecutionProvider"])

    def final(*inputs: Tensor) -> Tensor:
        given = {name: values.detach().float().cpu().numpy() for name, values in zip(_INPUTS, inputs, strict=True)}
        (logits,) = session.run(None, {one.name: given[one.name] for one in session.get_inputs()})
        return torch.from_numpy(logits).to(inputs[0].device)

    return final
