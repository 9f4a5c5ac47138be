"""Random small graphs, with shared weights, awkward names and stale shape annotations."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import samebits as sb
from support import cosine, peer_run

WIDTH, HEADS = 16, 2
# Among them are the names that the writer and its functions use.
NAMES = ["x", "y", "value", "value_1", "result", "w.int8", "w", "w.scale", "scale", "codes", "0"]
NAMES += [
    "a b",
    " ",
    "/layer.0/MatMul_output_0",
    "onnx::Add_7",
    "名前",
    "a\nb",
    "?",
    "'\"",
    "n" * 300,
]


class RandomGraph:
    """Each step takes tensors of [batch, tokens, WIDTH] and gives one."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.used, self.nodes, self.initializers = set(), [], []
        self.inputs = [self.name(), self.name()]
        self.matrices = [self.weight(WIDTH, WIDTH) for _ in range(3)]
        self.table, self.vectors = self.weight(70, WIDTH), [self.weight(WIDTH) for _ in range(2)]
        self.values = [self.inputs[0], self.add("Gather", self.table, self.inputs[1])]
        self.values.append(self.product(self.values[0]))

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def name(self):
        name = self.pick(NAMES)
        while name in self.used:
            name += self.pick(["_1", ".int8", "/", "_2"])
        self.used.add(name)
        return name

    def add(self, op, *inputs, **attributes):
        output = self.name()
        self.nodes.append(
            helper.make_node(op, inputs, [output], self.pick(["", *NAMES]), **attributes)
        )
        return output

    def constant(self, value, dtype=np.float32):
        tensor = numpy_helper.from_array(np.asarray(value, dtype))
        if self.rng.random() < 0.3:
            return self.add("Constant", value=tensor)
        tensor.name = self.name()
        self.initializers.append(tensor)
        return tensor.name

    def weight(self, *shape):
        return self.constant(
            self.rng.standard_normal(shape) / (4 if shape == (WIDTH, WIDTH) else 1)
        )

    def product(self, x):
        weight = self.pick(self.matrices)
        for _ in range(self.rng.integers(3)):
            op, attributes = self.pick([("Transpose", {}), ("Identity", {}), ("Cast", {"to": 1})])
            weight = self.add(op, weight, **attributes)
        return self.add("MatMul", x, weight)

    def tied(self, x):
        logits = self.add("MatMul", x, self.add("Transpose", self.table))
        return self.add("MatMul", self.add("Mul", logits, self.constant(0.01)), self.table)

    def gemm(self, x):
        rows = self.add("Reshape", x, self.constant([-1, WIDTH], np.int64))
        operands = rows, self.pick(self.matrices), self.pick(self.vectors)
        result = self.add("Gemm", *operands, transB=self.pick([0, 1]), alpha=self.pick([1.0, 0.5]))
        return self.add("Reshape", result, self.add("Shape", self.pick(self.values)))

    def combine(self, x):
        operands = [x, self.pick([*self.values, *self.vectors])][:: self.pick([1, -1])]
        return self.add(self.pick(["Add", "Add", "Sub", "Max"]), *operands)

    def activate(self, x):
        return self.add(self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Identity"]), x)

    def gelu(self, x):
        """Or something that only looks like it."""
        gate = self.add("Erf", self.add("Div", x, self.constant(self.pick([2**0.5, 2**0.5, 1.5]))))
        factors = [x, self.constant(0.5), self.add("Add", gate, self.constant(1))]
        first, second, third = map(str, self.rng.permutation(factors))
        return self.add("Mul", self.add("Mul", first, second), third)

    def norm(self, x):
        axes = self.constant([self.pick([-1, 2, 1])], np.int64)
        centred = self.add("Sub", x, self.add("ReduceMean", x, axes))
        variance = self.add("ReduceMean", self.add("Mul", centred, centred), axes)
        root = self.add("Sqrt", self.add("Add", variance, self.constant(0.1)))
        self.values.append(self.pick([x, centred]))
        return self.add("Mul", self.add("Div", centred, root), self.pick(self.vectors))

    def attention(self, x):
        def heads(value, order):
            split = self.add("Reshape", value, self.constant([0, 0, HEADS, -1], np.int64))
            return self.add("Transpose", split, perm=order)

        query, key = heads(self.product(x), [0, 2, 1, 3]), heads(self.product(x), [0, 2, 3, 1])
        scores = self.add("Mul", self.add("MatMul", query, key), self.constant(0.1))
        weights = self.add("Softmax", scores, axis=self.pick([-1, 3, 2]))
        mixed = self.add("MatMul", weights, heads(self.pick(self.values), [0, 2, 1, 3]))
        joined = self.add("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.add("Reshape", joined, self.add("Shape", x))

    def choose(self, x):
        def branch():
            outer, self.nodes = (self.nodes, self.values[:]), []
            result = self.add("Identity", self.step(x))
            graph = helper.make_graph(self.nodes, "branch", [], [self.port(result, None)])
            self.nodes, self.values = outer
            return graph

        condition = self.add(
            "Greater", self.add("Size", x), self.constant(self.pick([0, 999]), np.int64)
        )
        return self.add("If", condition, then_branch=branch(), else_branch=branch())

    def step(self, x):
        kinds = [self.product, self.tied, self.gemm, self.combine, self.combine, self.activate]
        return self.pick([*kinds, self.gelu, self.norm, self.attention, self.choose])(x)

    @staticmethod
    def port(name, shape, dtype=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, dtype, shape)

    def model(self):
        for _ in range(self.rng.integers(2, 9)):
            self.values.append(self.step(self.pick(self.values[-3:])))
        outputs = dict.fromkeys([self.values[-1], self.values[2], self.pick(self.values)])
        axes = self.pick([["batch", "tokens"], [None, None], [2, 5], ["a b", "2*a"]])
        inputs = [
            self.port(self.inputs[0], [*axes, WIDTH]),
            self.port(self.inputs[1], axes, TensorProto.INT64),
        ]
        inputs += [
            self.port(t.name, t.dims, t.data_type) for t in self.initializers[:: self.pick([1, 99])]
        ]
        stale = [[1, 7, WIDTH], ["batch", "batch", 3], [9], [None] * 3]
        graph = helper.make_graph(
            self.nodes,
            "random",
            inputs,
            [self.port(name, self.pick(stale[:2])) for name in outputs if name not in self.inputs],
            self.initializers,
            value_info=[self.port(name, self.pick(stale)) for name in self.values[1:]],
        )
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.pick([18, 21]))]
        )


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_passes_keep_the_result_and_the_quantized_file_is_valid(save, tmp_path, first):
    for seed in range(first, first + 50):
        graph = RandomGraph(seed)
        model = graph.model()
        arrays = (
            graph.rng.standard_normal((2, 5, WIDTH), np.float32),
            graph.rng.integers(70, size=(2, 5)),
        )
        feeds = dict(zip(graph.inputs, arrays, strict=True))
        source, output = save(model), tmp_path / "int8.onnx"
        expected = ReferenceEvaluator(model).run(None, feeds)
        sb.quantize_model(source, output)
        onnx.checker.check_model(output, full_check=True)
        results = (
            sb.Session(source).run(None, feeds),
            sb.Session(output).run(None, feeds),
            peer_run(output, feeds),
        )
        for exact, ours, quantized, theirs in zip(expected, *results, strict=True):
            bound = 1e-5 * max(np.abs(exact).max(), 1)
            np.testing.assert_allclose(ours, exact, rtol=0, atol=bound, err_msg=f"seed {seed}")
            if exact.any():
                assert cosine(quantized.ravel(), exact.ravel()) > 0.99, seed
                assert cosine(quantized.ravel(), theirs.ravel()) > 0.9999, seed
