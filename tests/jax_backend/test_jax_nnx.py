"""Flax NNX. It has a file of its own, since it does not import on every version of JAX."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from support import assert_blames, diagnosis_of, failure_of

import gradpdb

X = np.array([[1.0, 2], [0, 0], [3, 1]], np.float32)


def test_an_nnx_step():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.Linear(2, 4, use_bias=False, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x):
            hidden = self.dropout(self.layer(x))
            return jnp.sqrt(jnp.sum(hidden**2, -1))  # culprit

    @nnx.jit
    def step(net, optimizer):
        loss, grads = nnx.value_and_grad(lambda net: net(X).mean())(net)
        optimizer.update(net, grads)
        return loss

    net = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, optax.sgd(0.1), wrt=nnx.Param)
    failure = failure_of(lambda: step(net, optimizer))
    assert_blames(failure.diagnosis, "backward-nonfinite")
    seen = failure.culprit.stack[-1].locals
    np.testing.assert_array_equal(seen["self"].layer.kernel[...], net.layer.kernel[...])


class Tagger(nnx.Module):
    def __init__(self, rngs):
        self.emb = nnx.Embed(4, 2, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros(()))

    def __call__(self, ids, weight):
        return jnp.linalg.norm(weight * self.emb(ids)) + self.bias[...]  # culprit


def test_a_result_is_named_by_its_path_in_the_model():
    @nnx.jit
    def step(net, optimizer, ids, weight):
        optimizer.update(net, nnx.grad(Tagger.__call__)(net, ids, weight))

    tagger, ids = Tagger(nnx.Rngs(0)), jnp.array([1])
    optimizer = nnx.Optimizer(tagger, optax.sgd(0.1), wrt=nnx.Param)
    with gradpdb.record():
        step(tagger, optimizer, ids, 1.0)
    jitted = diagnosis_of(lambda: step(tagger, optimizer, ids, 0.0))
    assert_blames(jitted, "backward-nonfinite")
    assert jitted.trail[-1].what == "the NaN reached tagger.emb.embedding"
    eager = diagnosis_of(lambda: nnx.grad(Tagger.__call__)(tagger, ids, 0.0))
    assert_blames(eager, "backward-nonfinite")
    assert eager.trail[-1].what == "the NaN reached the gradient of tagger.emb.embedding"
