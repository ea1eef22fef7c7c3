"""A model's other methods are replayed like its `forward`, and only where that hides nothing."""

import pytest

MODEL = """
import os, sys, numpy as np, torch
class Base(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).cuda()
        self.count = 0
"""


@pytest.mark.slow
def test_sampling_and_a_loss_are_replayed_with_the_peak_of_a_real_run(fit, script):
    job = """
class Diffusion(Base):
    @torch.no_grad()
    def sample(self, rows):
        os.write(2, b"sampled\\n")
        x = torch.randn(rows, 1024, device="cuda")
        for _ in range(5):
            x = x - self.net(x) * torch.randn_like(x)
        return x
    def loss(self, x):
        os.write(2, b"scored\\n")
        return (self.net(x).exp().tanh() - x).square().mean()
model = Diffusion()
optimizer = torch.optim.Adam(model.parameters())
for step in range(int(sys.argv[1])):
    sum(model.loss(torch.empty(4096, 1024, device="cuda")) for _ in range(2)).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert model.sample(512).shape == (512, 1024)
"""
    short, long = (fit([*script(MODEL + job), steps]) for steps in ("3", "400"))
    assert long["covered"] == ["400 training steps", "the script to its end"]
    assert 3 < long.output.count("sampled") < 40 and 6 < long.output.count("scored") < 80
    assert long.device["peak_allocated_bytes"] == pytest.approx(short.device["peak_allocated_bytes"], rel=0.02)


LATE = {
    "count": ("self.count += 1; n = self.count", "None"),
    "number": ("n = given", "step"),
    "numpy number": ("n = given", "np.int64(step)"),
    "array": ("n = given.sum()", "np.array([[step]])"),
    "host tensor": ("n = given.sum()", "torch.tensor([[step]])"),
    "uploaded array": ("n = torch.from_numpy(given).cuda().sum().item()", "np.array([float(step)])"),
    "iterator": ("n = next(given)", "iter([step])"),
    "global": ("n = step", "None"),
}


def test_a_method_that_does_more_in_one_late_call_really_runs_then(fit, script):
    job = MODEL + "torch.set_grad_enabled(False)\n"
    for name, (read, given) in LATE.items():
        job += f"""
class Late(Base):
    def predict(self, given):
        {read}
        if n == 77:
            os.write(2, b"met: {name};")
        return self.net(torch.empty(64, 1024, device="cuda"))
model = Late()
for step in range(1, 90):
    model.predict({given})
"""
    answer = fit(script(job))
    assert [name for name in LATE if f"met: {name};" not in answer.output] == []


@pytest.mark.slow
def test_a_method_with_a_backward_pass_or_a_loader_of_its_own_always_runs(fit, script):
    job = """
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4, 1)), batch_size=2)
class Learner(Base):
    def learn(self):
        os.write(2, b"learned\\n")
        self.net(torch.empty(64, 1024, device="cuda")).sum().backward()
    @torch.no_grad()
    def validate(self):
        os.write(2, b"validated\\n")
        for _ in loader:
            self.net(torch.empty(64, 1024, device="cuda"))
model = Learner()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(40):
    model.learn()
    optimizer.step()
    model.validate()
"""
    output = fit(script(MODEL + job)).output
    assert (output.count("learned"), output.count("validated")) == (40, 40)


@pytest.mark.slow
def test_a_module_that_leaves_its_loss_in_an_attribute_is_replayed_with_it(fit, script):
    job = """
class Scored(Base):
    def forward(self, x):
        os.write(2, b"scored\\n")
        self.maps = self.net(x).exp()
        self.last_loss = self.maps.square().mean()
        return self.maps.tanh()
model = Scored()
optimizer = torch.optim.Adam(model.parameters())
for step in range(int(sys.argv[1])):
    model(torch.empty(8192, 1024, device="cuda"))
    model.last_loss.backward()
    assert model.net[0].weight.grad is not None and model.maps.shape == (8192, 1024)
    optimizer.step()
    optimizer.zero_grad()
"""
    short, long = (fit([*script(MODEL + job), steps]) for steps in ("3", "400"))
    assert 3 < long.output.count("scored") < 40 and "rehearsed again" not in long.output
    assert long.device["peak_allocated_bytes"] == pytest.approx(short.device["peak_allocated_bytes"], rel=0.02)


@pytest.mark.slow
def test_a_kept_tensor_that_counts_or_that_lengthens_a_graph_is_never_replayed(fit, script):
    job = """
class Counting(Base):
    def forward(self, x):
        self.seen = self.seen + 1
        os.write(2, b"counted\\n")
        return self.net(x)
class Recurrent(Base):
    def forward(self, x):
        os.write(2, b"carried\\n")
        self.hidden = self.net(x + self.hidden)
        return self.hidden
counting, recurrent = Counting(), Recurrent()
counting.seen, recurrent.hidden = torch.zeros(2, device="cuda"), torch.empty(1024, 1024, device="cuda")
for _ in range(60):
    counting(torch.empty(64, 1024, device="cuda"))
    recurrent(torch.empty(1024, 1024, device="cuda"))
"""
    answer = fit(script(MODEL + job))
    assert (answer.output.count("counted"), answer.output.count("carried")) == (60, 60)
    assert answer.device["peak_allocated_bytes"] >= 60 * 8 * (4 << 20)


@pytest.mark.parametrize("devices", ["1", "2"])
@pytest.mark.slow
def test_data_parallel_is_replayed_with_the_peaks_of_a_real_run(fit, script, devices):
    job = """
class Noisy(Base):
    def forward(self, x):
        os.write(2, b"ran\\n")
        return self.net(x).exp()
model = torch.nn.DataParallel(Noisy())
optimizer = torch.optim.Adam(model.parameters())
for step in range(int(sys.argv[1])):
    model(torch.empty(16384, 1024, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    short, long = (fit([*script(MODEL + job), steps], "--gpus", devices) for steps in ("2", "400"))
    assert long.output.count("ran\n") < 60 and "rehearsed again" not in long.output
    whole, replayed = ([it["peak_allocated_bytes"] for it in answer["pools"][1:]] for answer in (short, long))
    assert len(whole) == int(devices) and replayed == pytest.approx(whole, rel=0.02)
