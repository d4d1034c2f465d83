"""Run a packed graph on the CPU, by replacing its CUDA-only attention operator with an equivalent function."""

import onnx
import onnx.parser

from scoreline.scoring import onnx_model
from scoreline.scoring.device import open_session

# The replacement sums over the whole run, so its fp16 rounding depends on a window's offset.
EMULATION_TOLERANCE = 1e-3
ATTENTION_FUNCTION = """
<domain: "test", opset_import: ["": 17, "com.microsoft": 1]>
PackedMultiHeadAttention <num_heads> (queries, keys, values, offsets) => (context) {
    zero = Constant <value = int64[1] {0}> ()
    leading_axes = Constant <value = int64[2] {0, 1}> ()
    one = Constant <value = int64[1] {1}> ()
    first = Constant <value = int32 {0}> ()
    increment = Constant <value = int32 {1}> ()
    last = Constant <value = int64 {-1}> ()
    token_count = Gather(offsets, last)
    tokens = Range(first, token_count, increment)
    token_column = Unsqueeze(tokens, one)
    is_after = GreaterOrEqual(token_column, offsets)
    after_counts = Cast <to = 1> (is_after)
    window_column = ReduceSum(after_counts, one)
    window_row = Transpose(window_column)
    is_same_window = Equal(window_column, window_row)
    kept = Constant <value = float {0}> ()
    masked = Constant <value = float {-10000}> ()
    mask = Where(is_same_window, kept, masked)
    half_mask = Cast <to = 10> (mask)
    bias = Unsqueeze(half_mask, leading_axes)
    q = Unsqueeze(queries, zero)
    k = Unsqueeze(keys, zero)
    v = Unsqueeze(values, zero)
    batched = com.microsoft.MultiHeadAttention <num_heads: int = @num_heads> (q, k, v, , , bias)
    context = Squeeze(batched, zero)
}
"""


def emulate_cuda_sessions(monkeypatch):
    def open_cpu_session(graph_bytes, device, threads, **options):
        model = onnx.load_from_string(graph_bytes)
        for node in model.graph.node:
            if node.op_type == "PackedMultiHeadAttention":
                node.domain = "test"
                del node.input[3:5]
        model.functions.append(onnx.parser.parse_function(ATTENTION_FUNCTION))
        model.opset_import.append(onnx.helper.make_opsetid("test", 1))
        return open_session(model.SerializeToString(), "cpu", threads, **options)

    monkeypatch.setattr(onnx_model, "open_session", open_cpu_session)
    monkeypatch.setattr("scoreline.scoring.device._probe_cuda", lambda: None)
    monkeypatch.setattr("scoreline.scoring.packing.TOKENS_PER_RUN", 256)
    monkeypatch.setattr("scoreline.scoring.packing.WINDOWS_PER_RUN", 16)
