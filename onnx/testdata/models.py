"""Write the models that the tests and benchmarks run: python models.py FOLDER."""

import sys
from pathlib import Path

import numpy as np
import onnx.parser
from numpy.typing import NDArray

import onnx
from onnx import numpy_helper

TYPES = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float",
    "double",
    "float8e4m3fn",
    "float8e4m3fnuz",
    "float8e5m2",
    "float8e5m2fnuz",
]

GRAPHS = {
    "pair": """(float[n] a, float[n] b) => (float[n] sum, float[n] product) {
        sum = Add(a, b)
        product = Mul(a, b) }""",
    # The output's shape depends on the values.
    "nonzero": """(float[n] x) => (int64[1, found] where) { where = NonZero(x) }""",
    # The same, but the declared shape claims otherwise.
    "misdeclared": """(float[n] x) => (int64[1, n] where) { where = NonZero(x) }""",
    # Outputs that no operator writes.
    "aliases": """(float[n] x) => (float[n] x, float[2] fixed, float[?] once, float[?, ?] again)
        <float[2] fixed = {3, 4}, int64[2] row = {1, -1}> {
        once = Unique(x)
        again = Reshape(once, row) }""",
    "ranks": """(float scalar, float[] any) => (float[] scaled, float negated) {
        scaled = Mul(scalar, any)
        negated = Neg(scalar) }""",
    "sequence": """(float[n] x) => (seq(float[n]) list, float[n] negated) {
        list = SequenceConstruct(x)
        negated = Neg(x) }""",
    "strings": """(string[n] words) => (string[n] same) { same = Identity(words) }""",
    "types": "({}) => ({}) {{ {} }}".format(
        ", ".join(f"{t}[n] in_{t}" for t in TYPES),
        ", ".join(f"{t}[n] out_{t}" for t in TYPES),
        " ".join(f"out_{t} = Identity(in_{t})" for t in TYPES),
    ),
    # Needs 4n^2 bytes of scratch for y = x * sum(x).
    "outer": """(float[n] x) => (float[n] y) <int64[1] last = {1}> {
        column = Unsqueeze(x, last)
        square = Mul(column, x)
        y = ReduceSum<keepdims = 0>(square, last) }""",
    # The same, with an output whose length the runtime cannot foresee.
    "outer_unique": """(float[n] x) => (float[distinct] y) <int64[1] last = {1}> {
        column = Unsqueeze(x, last)
        square = Mul(column, x)
        sums = ReduceSum<keepdims = 0>(square, last)
        y = Unique(sums) }""",
    # Needs as much scratch as the value of its input says.
    "ones": """(int64[1] count) => (float total) {
        ones = ConstantOfShape<value = float[1] {1}>(count)
        total = ReduceSum<keepdims = 0>(ones) }""",
    # Holds two such blocks at once.
    "ones_twice": """(int64[1] count) => (float total) {
        ones = ConstantOfShape<value = float[1] {1}>(count)
        twos = Sum(ones, ones)
        total = ReduceSum<keepdims = 0>(twos) }""",
    # Runs, and allocates, as often as its input says.
    "loop": """(int64 trips, float[n] x) => (float[?] y) <bool go = {1}> {
        looped = Loop(trips, go, x) <body = step (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
            d = Identity(c)
            one = Constant<value = float {1}>()
            w = Add(v, one) }>
        y = Unique(looped) }""",
    "table": """(int64[n] ids) => (float[n, 1024] rows) { rows = Gather(table, ids) }""",
    "conv": """(float[1, 256, 4, 4] x) => (float[1, 256, 2, 2] y) { y = Conv(x, kernel) }""",
    "mlp": """(float[batch, 64] x) => (float[batch, 10] y) {
        a = Gemm(x, w1, b1)
        b = Relu(a)
        c = Gemm(b, w2, b2)
        y = Softmax(c) }""",
    "big": """(float[rows, 1] x) => (float[rows, 4096] y) { y = Add(x, ramp) }""",
    # A weight that is an input too.
    "defaults": """(float[n] x, float[1] scale) => (float[n] y) { y = Mul(x, scale) }""",
    "same": """(float[n] x) => (float[n] y) { y = Identity(x) }""",
    "custom": """(float[n] x) => (float[n] y) { y = berth.test.Twice(x) }""",
    # Frees blocks of many sizes: it holds at most 19 times its input, and allocates 54 times that.
    "growing": "(float[n, 1024] a1) => (float[?, 1024] a10) {{ {} }}".format(
        " ".join(f"a{i} = Concat<axis = 0>(a{i - 1}, a1)" for i in range(2, 11))
    ),
    # The runtime widens these weights to floats on the CPU.
    "halves": """(float16[n, 1024] x) => (float16[n, 2048] y) { y = MatMul(x, w) }""",
    # Weights of 32 MiB: those that the runtime repacks, those that it keeps, and those that it is lent.
    "heavy_matrix": """(float[n, 2048] x) => (float[n, 4096] y) { y = MatMul(x, w) }""",
    "heavy_kernel": "(float[1, 1024, 1, 1] x) => (float[1, 1024, 1, 1] x8) {{ x1 = Conv(x, w0) {} }}".format(
        " ".join(f"x{i + 1} = Conv(x{i}, w{i})" for i in range(1, 8))
    ),
    "heavy_table": """(int64[n] x) => (float[n, 4096] y) { y = Gather(w, x) }""",
}


def weights() -> dict[str, dict[str, NDArray[np.floating]]]:
    rng = np.random.default_rng(0)

    def random(*shape: int) -> NDArray[np.float32]:
        return rng.standard_normal(shape, dtype=np.float32)

    return {
        "table": {"table": np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)},
        "conv": {"kernel": random(256, 256, 3, 3)},
        "mlp": {
            "w1": random(64, 128),
            "b1": random(128),
            "w2": random(128, 10),
            "b2": random(10),
        },
        "big": {"ramp": np.arange(4096, dtype=np.float32)},
        "defaults": {"scale": np.array([10], dtype=np.float32)},
        "halves": {"w": np.ones((1024, 2048), dtype=np.float16)},
        "heavy_matrix": {"w": np.ones((2048, 4096), dtype=np.float32)},
        "heavy_kernel": {f"w{i}": np.full((1024, 1024, 1, 1), i, dtype=np.float32) for i in range(8)},
        "heavy_table": {"w": np.ones((2048, 4096), dtype=np.float32)},
    }


def main() -> None:
    folder = Path(sys.argv[1])
    tensors = weights()
    for name, graph in GRAPHS.items():
        model = onnx.parser.parse_model(
            f'<ir_version: 9, opset_import: ["": 19, "berth.test": 1]> {name} {graph}'
        )
        for key, value in tensors.get(name, {}).items():
            model.graph.initializer.append(numpy_helper.from_array(value, key))
        if name == "defaults":
            model.producer_name, model.domain = "models.py", "org.example"
            model.doc_string, model.model_version = "Scales a vector.", 7
            onnx.helper.set_model_props(model, {"unit": "größe", "empty": ""})
        onnx.save(model, folder / f"{name}.onnx")
        if name == "table":
            onnx.save(
                model,
                folder / "external.onnx",
                save_as_external_data=True,
                location="external.data",
            )


if __name__ == "__main__":
    main()
