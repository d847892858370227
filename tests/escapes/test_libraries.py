"""Real libraries that stop at a NaN, or handle their own."""

import warnings

import numpy as np
import pytest
import torch
from support import assert_blames, diagnosis_of, line_at

import gradpdb

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("validating_distributions"),
]
FORWARD = "forward-nonfinite"


def test_ppo_is_given_an_infinite_observation():
    gym, sb3 = pytest.importorskip("gymnasium"), pytest.importorskip("stable_baselines3")

    class Lidar(gym.Env):
        observation_space = action_space = gym.spaces.Box(-1, 1, (2,))
        t = 0

        def reset(self, seed=None, options=None):
            return np.zeros(2, "float32"), {}

        def step(self, action):
            self.t += 1
            gaps = np.array([self.t - 5.0] * 2, "float32")
            closeness = 1 / gaps  # culprit
            return closeness, 0.0, False, False, {}

    def program():
        warnings.simplefilter("default", RuntimeWarning)
        sb3.PPO("MlpPolicy", Lidar(), n_steps=16, batch_size=16, seed=0, device="cpu").learn(16)

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert "made the program raise ValueError" in found.summary


@pytest.mark.parametrize(("error", "sign"), [("NotPSDError", 1), ("NanError", 0)])
def test_gpytorch_cannot_factorise_a_kernel(error, sign):
    gpytorch = pytest.importorskip("gpytorch")

    class Inverse(gpytorch.kernels.Kernel):
        def forward(self, x1, x2, **settings):
            return sign / (1 - (x1 - x2.mT).abs())  # culprit

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), Inverse()(x))

    def program():
        x, y = torch.tensor([0.0, 0.25, 1.0]), torch.zeros(3)
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
        model = Model(x, y, likelihood)
        gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)(model(x), y)

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert error in found.summary


def test_a_float16_gpt2_fails_in_multinomial():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=3, n_head=2, n_embd=16, vocab_size=32)
    model = transformers.GPT2LMHeadModel(config).half().eval()
    with torch.no_grad():
        mlp = model.transformer.h[1].mlp
        mlp.c_fc.weight *= 300
        mlp.c_proj.weight.fill_(3000)

    def program():
        model.generate(torch.tensor([[1, 2, 3]]), do_sample=True, max_new_tokens=4, pad_token_id=0)

    found = diagnosis_of(program)
    assert found.culprit.module.endswith("transformer.h.1.mlp.c_proj")
    assert "float16" in found.hint and "multinomial" in line_at(found.trail[-1])


def test_an_adjoint_solver_stops_at_its_inner_gradient():
    torchdiffeq = pytest.importorskip("torchdiffeq")

    class Drag(torch.nn.Module):
        def forward(self, t, y):
            return -y * (y * y).sum(-1, keepdim=True).sqrt()  # culprit

    def program():
        y = torch.tensor([[1.0, 2.0], [0.0, 0.0]], requires_grad=True)
        torchdiffeq.odeint_adjoint(Drag(), y, torch.tensor([0.0, 1.0]))[-1].sum().backward()

    assert_blames(diagnosis_of(program), "backward-nonfinite")


def nuts(model):
    pyro = pytest.importorskip("pyro")
    pyro.set_rng_seed(0)
    kernel = pyro.infer.NUTS(lambda: model(pyro, pyro.distributions), max_tree_depth=3)
    chain = pyro.infer.MCMC(kernel, num_samples=4, warmup_steps=10, disable_progbar=True)
    chain.run()
    return chain.get_samples()["w"].tolist()


def test_nuts_rejects_its_own_divergences():
    def model(pyro, dist):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.factor("wall", w.log())

    plain = nuts(model)
    with gradpdb.record():
        assert nuts(model) == plain


def test_nuts_gives_up_on_a_density_that_is_nan_everywhere():
    def model(pyro, dist):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.factor("wall", (-1 - w * w).log())  # culprit

    assert_blames(diagnosis_of(lambda: nuts(model)), FORWARD)
