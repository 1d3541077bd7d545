"""Time the peer's network on one thread, and print the seconds: ``python peer.py SLICE_COUNT``.

Body-part regression (the ``bpreg`` package) runs VGG16's convolutions on each slice at 128 × 128. The weights
here are random, since they do not affect the time. Reading and resampling are not counted.

ONNX Runtime is faster than PyTorch on this network, but has no build for Python 3.15. This script therefore
runs in a Python 3.14 subprocess, and must not import bodyrange or the harness.
"""

import sys
import time

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

_BLOCKS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
_SIDE, _BATCH = 128, 10


def time_vgg16(slice_count: int) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(_build_vgg16(), options, providers=["CPUExecutionProvider"])
    images = np.random.default_rng(0).random((slice_count, 1, _SIDE, _SIDE), np.float32)
    session.run(None, {"0": images[:_BATCH]})
    start = time.perf_counter()
    for first in range(0, slice_count, _BATCH):
        session.run(None, {"0": images[first : first + _BATCH]})
    return time.perf_counter() - start


def _build_vgg16() -> bytes:
    rng, nodes, weights, channels = np.random.default_rng(0), [], [], 1

    def add_node(op_type: str, *inputs: str, **attributes: object) -> None:
        nodes.append(
            helper.make_node(op_type, [str(len(nodes)), *inputs], [str(len(nodes) + 1)], **attributes)
        )

    for block in _BLOCKS:
        for width in block:
            kernel = rng.normal(0, (2 / (9 * channels)) ** 0.5, (width, channels, 3, 3))
            weights.append(numpy_helper.from_array(kernel.astype(np.float32), f"kernel{len(weights)}"))
            add_node("Conv", weights[-1].name, pads=[1, 1, 1, 1])
            add_node("Relu")
            channels = width
        add_node("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    graph = helper.make_graph(
        nodes,
        "VGG16",
        [helper.make_tensor_value_info("0", TensorProto.FLOAT, ["slices", 1, _SIDE, _SIDE])],
        [helper.make_tensor_value_info(str(len(nodes)), TensorProto.FLOAT, None)],
        weights,
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString()


if __name__ == "__main__":
    print(time_vgg16(int(sys.argv[1])))
