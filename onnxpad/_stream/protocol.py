"""How a streaming file is called. It is stored in the file's metadata, as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import onnx

from onnxpad._report import OnnxPadError

METADATA, FORMAT = "onnxpad.stream", 1


@dataclass(frozen=True)
class StreamedOutput:
    """It lags its input by `delay` of its own elements. `keep` names its range that is real."""

    axis: int
    keep: str
    delay: int


@dataclass(frozen=True)
class Protocol:
    """`length` and `done` are the names of those tensors.

    Attributes:
        inputs: The axis of each input that streams. `chunk` is the first one's length.
        states: For each input that holds a state, the output with its next value.
        least: The shortest stream that is right.
        most_calls: After the chunk that ends the stream, it is done within so many more.
    """

    chunk: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, StreamedOutput]
    length: str
    done: str
    states: Mapping[str, str]
    least: int
    most_calls: int

    @property
    def added_outputs(self) -> set[str]:
        """Those that the original does not have."""
        return {self.done, *self.states.values(), *(each.keep for each in self.outputs.values())}

    def store(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=METADATA, value=json.dumps({"format": FORMAT, **asdict(self)}))


def stored_in(model: onnx.ModelProto) -> Protocol:
    text = next((entry.value for entry in model.metadata_props if entry.key == METADATA), None)
    if text is None:
        raise OnnxPadError("The model is not a streaming file. Make one with `onnxpad stream`.")
    try:
        fields = json.loads(text)
        if fields.pop("format") != FORMAT:
            raise OnnxPadError("The streaming file is from a later onnxpad. Upgrade to read it.")
        outputs = {name: StreamedOutput(**each) for name, each in fields["outputs"].items()}
        protocol = Protocol(**fields | {"outputs": outputs})
        named = {*protocol.inputs, *protocol.states, protocol.length, *outputs}
        named |= protocol.added_outputs
    except (ValueError, TypeError, KeyError, AttributeError):
        raise OnnxPadError(f"The streaming file's metadata '{METADATA}' is damaged.") from None
    if not named <= {value.name for value in (*model.graph.input, *model.graph.output)}:
        raise OnnxPadError(f"The metadata '{METADATA}' names tensors that the file does not have.")
    return protocol
