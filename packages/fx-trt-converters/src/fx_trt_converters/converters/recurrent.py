"""LSTM, GRU and plain recurrent layers, as loops over a sequence of any length."""

from __future__ import annotations

from collections.abc import Sequence

from ..builder.arithmetic import matmul
from ..builder.control import Loop
from ..builder.movement import concat, narrow, stack, take, transpose
from ..builder.value import Size, Value
from .table import Op, converts


@converts("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def recurrent(
    op: Op,
    x: Value,
    initial: Value | list[Value],
    parameters: list[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    initial = initial if isinstance(initial, list) else [initial]
    directions = 2 if bidirectional else 1
    each = len(parameters) // (layers * directions)
    x = transpose(x, 0, 1) if batch_first else x
    length = x.size(0)
    finals = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            state = [take(part, 0, op.net.value(index)) for part in initial]
            weights: list[Value | None] = list(parameters[index * each : (index + 1) * each])
            weights[2:2] = [] if has_biases else [None, None]
            output, state = _sweep(op.name, x, length, state, weights, reverse=direction == 1)
            outputs.append(output)
            finals.append(state)
        x = concat(outputs, -1)
    x = transpose(x, 0, 1) if batch_first else x
    return [x, *(stack(parts, 0) for parts in zip(*finals, strict=True))]


def _sweep(
    kind: str,
    x: Value,
    length: Size,
    initial: list[Value],
    weights: Sequence[Value | None],
    reverse: bool,
) -> tuple[Value, list[Value]]:
    """One direction of one layer: its outputs, and its last state."""
    input_weight, state_weight, input_bias, state_bias, *projection = weights
    loop = Loop(initial)
    loop.run_for(length)
    from_input = loop.slices(_linear(x, input_weight, input_bias), reverse)
    from_state = _linear(loop.state[0], state_weight, state_bias)
    if kind == "lstm":
        enter, forget, fresh, leave = _gates(from_input + from_state, 4)
        cell = _sigmoid(forget) * loop.state[1] + _sigmoid(enter) * fresh.activation("TANH")
        hidden = _sigmoid(leave) * cell.activation("TANH")
        state = [_linear(hidden, projection[0], None) if projection else hidden, cell]
    elif kind == "gru":
        a, b = _gates(from_input, 3), _gates(from_state, 3)
        fresh = (a[2] + _sigmoid(a[0] + b[0]) * b[2]).activation("TANH")
        state = [fresh + _sigmoid(a[1] + b[1]) * (loop.state[0] - fresh)]
    else:
        state = [(from_input + from_state).activation(kind.removeprefix("rnn_").upper())]
    return loop.stacked(state[0], length, reverse), loop.close(state)


def _linear(x: Value, weight: Value | None, bias: Value | None) -> Value:
    assert weight is not None
    result = matmul(x, weight, transpose_b=True)
    return result if bias is None else result + bias


def _gates(x: Value, count: int) -> list[Value]:
    width = x.static_size(-1) // count
    return [narrow(x, -1, index * width, width) for index in range(count)]


def _sigmoid(x: Value) -> Value:
    return x.activation("SIGMOID")
