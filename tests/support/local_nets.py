"""Random nets whose every output reads only a neighbourhood along the last axis."""

import numpy as np
import onnx
from graphs import parse

FAR = 2**63 - 1


class Net:
    """Grows layer by layer. Its weights are positive, so that no path cancels another."""

    def __init__(self, rng):
        self.rng, self.lines, self.constants, self.stride = rng, [], [], 1

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, value, dtype=np.int64):
        name = f"c{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape):
        return self.constant(self.rng.uniform(0.5, 1.5, shape) / np.prod(shape[1:]), np.float32)

    def op(self, op, *inputs):
        self.lines.append(f"t{len(self.lines)} = {op} ({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def conv(self, x, stride=1, *, keeps_size=False, channels=(4, 4)):
        kernel, dilation = self.pick(2, 3, 5) + stride - 1, self.pick(1, 1, 2)
        total = (kernel - 1) * dilation + 1 - stride
        begin = int(self.rng.integers(total + 1))
        end = total - begin if keeps_size else int(self.rng.integers(total + 1))
        pads = f"pads=[0,{begin},0,{end}]"
        if dilation == 1 and not keeps_size:
            pads = self.pick(pads, pads, 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"')
        given = f"strides=[1,{stride}], dilations=[1,{dilation}], {pads}"
        return self.op(f"Conv <{given}>", x, self.weight(*channels, 1, kernel))

    def pool(self, x):
        given = f"kernel_shape=[1,3], strides=[1,{self.pick(1, 2)}], ceil_mode={self.pick(0, 1)}"
        pads = f"pads=[0,{self.pick(0, 1)},0,{self.pick(0, 1)}]"
        return self.op(f"{self.pick('MaxPool', 'AveragePool')} <{given}, {pads}>", x)

    def pad(self, x):
        amounts = self.constant([0, 0, 0, self.pick(0, 1, 3), 0, 0, 0, self.pick(-1, 0, 2)])
        return self.op(f'Pad <mode="{self.pick("constant", "edge", "reflect")}">', x, amounts)

    def crop(self, x):
        bounds = self.pick(0, 1, 3), self.pick(-2, FAR), 3, self.pick(1, 1, 2)
        return self.op("Slice", x, *(self.constant([n]) for n in bounds))

    def up(self, x):
        if self.pick(0, 1):
            kernel = self.pick(2, 3, 4, 6)
            begin = int(self.rng.integers(kernel - 1))
            given = f"strides=[1,2], pads=[0,{begin},0,{kernel - 2 - begin}]"
            return self.op(f"ConvTranspose <{given}>", x, self.weight(4, 4, 1, kernel))
        how = self.pick("half_pixel", "asymmetric", "pytorch_half_pixel")
        given = f'mode="{self.pick("nearest", "linear", "cubic")}", '
        given += f'nearest_mode="{self.pick("floor", "ceil", "round_prefer_floor")}", '
        given += f'coordinate_transformation_mode="{how}"'
        return self.op(f"Resize <{given}>", x, '""', self.constant([1, 1, 1, 2], np.float32))

    def shuffle(self, x):
        x = self.op("Reshape", self.conv(x, channels=(8, 4)), self.constant([1, 4, 2, -1]))
        x = self.op("Transpose <perm=[0,1,3,2]>", x)
        return self.op("Reshape", x, self.constant([1, 4, 1, -1]))

    def linear(self, x):
        x = self.op("MatMul", self.op("Transpose <perm=[0,2,3,1]>", x), self.weight(4, 4))
        return self.op("Transpose <perm=[0,3,1,2]>", x)

    def residual(self, x):
        return self.op("Add", x, self.conv(self.op("LeakyRelu", x), keeps_size=True))

    def skip(self, x):
        """It pads to an even length, goes down and up again, and crops."""
        length = self.op("Shape <start=3>", x)
        odd = self.op("Mod", length, self.constant([2]))
        even = self.op("Pad", x, self.op("Concat <axis=0>", self.constant([0] * 7), odd))
        back = self.up(self.residual(self.conv(even, 2, keeps_size=True)))
        back = self.op("Slice", back, self.constant([0]), length, self.constant([3]))
        return self.conv(self.op("Concat <axis=1>", x, back), channels=(4, 8))

    def down(self, x):
        return self.conv(x, self.pick(2, 3))


def local_net(seed):
    net, x = Net(np.random.default_rng(seed)), "x"
    layers = "conv pool pad crop up shuffle linear residual skip down".split()
    for _ in range(net.pick(1, 2, 3, 4)):
        x = getattr(net, net.pick(*layers))(x)
    net.lines.append(f"y = Identity ({net.conv(x)})")
    model = parse(f"(float[1,4,1,n] x) => (float[1,4,1,?] y) {{ {' '.join(net.lines)} }}")
    model.graph.initializer.extend(net.constants)
    return model
