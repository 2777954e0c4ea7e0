"""The rotation of numerics/rotation.py in Paddle's operators, for gradients and accelerators."""

import paddle

from ..numerics import rotation


def rotate_inputs(values: paddle.Tensor) -> paddle.Tensor:
    inputs = values.shape[-1]
    whole = inputs // rotation.WIDTH * rotation.WIDTH
    matrix = paddle.to_tensor(rotation.matrix(), place=values.place)
    runs = values[..., :whole].reshape([-1, rotation.WIDTH])
    turned = paddle.matmul(runs, matrix).reshape([*values.shape[:-1], whole])
    return turned if whole == inputs else paddle.concat([turned, values[..., whole:]], -1)


def rotate_weight(weight: paddle.Tensor) -> paddle.Tensor:
    return rotate_inputs(weight.T).T
