from pathlib import Path

import pytest
import tiny
import torch

from wq.sim import WeightQuantizerSim, dequantize, quantize_asymmetric


def test_asymmetric_by_hand():
    codes, scale, zero_point = quantize_asymmetric(torch.tensor([[-1.0, 0.0], [0.9, 2.0]]), bits=2)
    assert (codes.tolist(), scale.item(), zero_point.item()) == ([[0, 1], [2, 3]], 1, 1)
    assert (codes.dtype, zero_point.dtype) == (torch.uint8, torch.int32)
    assert dequantize(codes, scale, zero_point).tolist() == [[-1, 0], [1, 2]]


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize(("group_size", "shape"), [(None, ()), (-1, (5, 1)), (8, (5, 3))])
def test_asymmetric_is_within_half_a_step_and_keeps_zero(bits, group_size, shape):
    torch.manual_seed(bits)
    x = torch.randn(5, 24)
    x[0], x[1], x[:, 0] = 0, x[1].abs() + 1, 0
    codes, scale, zero_point = quantize_asymmetric(x, bits, group_size)
    error = (dequantize(codes, scale, zero_point) - x).abs()
    assert scale.shape == zero_point.shape == shape
    assert (error.view(*shape, -1) <= scale[..., None] * 0.5001).all()
    assert not error[:, 0].any()


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_simulator_equals_a_loop_over_groups(method):
    torch.manual_seed(0)
    weight, x = torch.randn(6, 70), torch.randn(3, 9, 70) * torch.rand(70)
    sim = WeightQuantizerSim(3, 32, method, protect_ratio=0.1).fit(weight, x)
    importance, expected = x.square().mean((0, 1)).sqrt(), weight.clone()
    for group, start in enumerate(range(0, 70, 32)):
        columns = torch.arange(start, min(start + 32, 70))
        kept = max(1, round(len(columns) * 0.1)) if method == "awq" else 0
        rounded = columns[importance[columns].argsort(descending=True)[kept:]]
        scale = weight[:, rounded].abs().amax(1, keepdim=True) / 3
        expected[:, rounded] = (weight[:, rounded] / scale).round() * scale
        torch.testing.assert_close(sim.scales[:, group], scale[:, 0])
    torch.testing.assert_close(sim.importance, importance)
    torch.testing.assert_close(sim.dequantize(), expected)
    torch.testing.assert_close(sim(x), x @ expected.T)
    torch.testing.assert_close(sim.mse(weight), (expected - weight).square().mean())
    assert sim.qweight.dtype == torch.int8
    assert sim.protected_mask.sum() == (6 * 7 if method == "awq" else 0)
    assert not sim.qweight[sim.protected_mask].any()


def test_bad_arguments():
    for call in (
        lambda: quantize_asymmetric(torch.ones(4), 9),
        lambda: quantize_asymmetric(torch.ones(4), 4, 3),
        lambda: quantize_asymmetric(torch.tensor([torch.nan])),
        lambda: WeightQuantizerSim(method="other"),
        lambda: WeightQuantizerSim().fit(torch.ones(2, 4), torch.ones(3, 5)),
    ):
        with pytest.raises(ValueError, match=r"must|divide"):
            call()


def test_command(wq, source, quick):
    flags = ("--bits", 3, "--bits", 4, "--group-size", 32, "--protect-ratio", 0, "--protect-ratio", 0.1, *quick)
    rows = wq("sim", source(), *flags, "--heatmap", "map.png", "--json").ok().json["layers"]
    assert len(rows) == 14 * 4
    plain3, protected3, plain4, _ = rows[:4]
    assert (plain3["bits_per_weight"], plain4["bits_per_weight"]) == (3.5, 4.5)
    assert protected3["bits_per_weight"] == pytest.approx(3.5 + 16 * 3 / 32 + 1 / 128, abs=1e-3)
    assert plain4["output_error"] < protected3["output_error"] < plain3["output_error"] < 0.1
    weight = tiny.build().get_parameter(plain4["layer"] + ".weight")
    assert plain4["weight_mse"] == pytest.approx(WeightQuantizerSim().fit(weight).mse(weight).item())
    assert [path.name for path in Path().iterdir()] == ["map.png"]
    assert "output error" in wq("sim", source(), *quick).ok().out
