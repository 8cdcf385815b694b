from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from tensordict import TensorDict

import datapipe as dp

FIXTURE = Path(__file__).parents[2] / "fixtures" / "stats-v1.json"


def test_a_validation_value_is_scaled_by_the_training_statistics(tmp_path):
    np.savez(tmp_path / "train.npz", p=np.array([8, 12], np.float32))
    np.savez(tmp_path / "val.npz", p=np.array([14], np.float32))
    dp.compute_stats(tmp_path / "train.npz", ["p"], output=tmp_path / "stats.json")
    validation = dp.Dataset(tmp_path / "val.npz", transforms=dp.Normalize(["p"], stats_file=tmp_path / "stats.json"))
    assert validation[0][0]["p"] == 2.0


@pytest.mark.parametrize("stage", ["transforms", "batch_transforms"])
def test_tiny_channel_first_cubes_get_unit_variance_in_float32(tmp_path, stage):
    cubes = np.random.default_rng(0).normal(1, 1, (3, 3, 3, 3)) * np.array([1e-9, 1, 1e3])[:, None, None]
    np.savez(tmp_path / "a.npz", u=cubes.astype(np.float32))
    normalize = dp.Normalize("u", stats=dp.compute_stats(tmp_path / "a.npz", "u", channel_axis=0))
    (batch,) = dp.DataLoader(dp.Dataset(tmp_path / "a.npz", **{stage: normalize}), 3)
    assert batch["u"].dtype == torch.float32
    np.testing.assert_allclose(batch["u"].numpy().std((0, 2, 3)), 1, rtol=1e-5)
    np.testing.assert_allclose(normalize.inverse(batch["u"]), cubes, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("front", [(), (2,), (2, 2)])
def test_channels_stay_right_under_leading_axes_and_a_constant_one_is_only_shifted(dtype, front):
    data = TensorDict(flow={"u": torch.tensor([[0, 3], [20.5, 22]], dtype=dtype).expand(*front, 2, 2)})
    normalize = dp.Normalize("flow/u", stats_file=FIXTURE)
    result = normalize(data)
    assert result["flow", "u"].dtype == dtype
    assert (result["flow", "u"] == torch.tensor([[-1, 2], [0, 1.5]])).all()
    assert (normalize.inverse(result) == data).all()


@pytest.mark.parametrize("options", [{"mins": 8, "maxs": 12}, {"stats_file": FIXTURE, "method": "min_max"}])
def test_min_max_maps_the_range_onto_minus_one_to_one(options):
    assert dp.Normalize("p", **options)(TensorDict(p=torch.tensor([8.0, 11, 12])))["p"].tolist() == [-1, 0.5, 1]


def test_values_come_from_configs_and_an_axis_counts_within_a_sample():
    config = OmegaConf.create({"means": {"s": {"u": [1, 2]}}, "stds": {"s/u": [1, 2]}, "channel_axis": {"s/u": 0}})
    batch = TensorDict({"s": {"u": torch.full((2, 2, 2), 4.0)}}, [2])
    assert dp.Normalize(["s/u"], **config)(batch)["s", "u"].tolist() == [[[3, 3], [1, 1]]] * 2


def test_inverse_takes_a_prediction_that_has_only_some_keys_and_keeps_its_gradient():
    normalize, prediction = dp.Normalize(["p", "flow/u"], stats_file=FIXTURE), torch.ones(1, requires_grad=True)
    assert normalize.inverse(TensorDict(p=prediction))["p"] == 12
    normalize.inverse(prediction, "target/p").backward()
    assert prediction.grad == 2


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ({"means": 0}, 1.0, "means and stds"),
        ({"means": 0, "stds": 1, "stats_file": FIXTURE}, 1.0, "It was given"),
        ({"means": 0, "stds": -1}, 1.0, "negative"),
        ({"means": float("nan"), "stds": 1}, 1.0, "finite"),
        ({"stats_file": FIXTURE}, 1.0, "no statistics for 'u' in .*stats-v1.json"),
        ({"stats_file": "absent.json"}, 1.0, "absent.json.*compute_stats"),
        ({"means": 0, "stds": 1}, 1, "Cast"),
        ({"means": [0, 0], "stds": 1}, [[1.0]] * 2, "can't be spread"),
        ({"means": [0, 0], "stds": 1, "channel_axis": 0}, [1.0] * 3, "3 channels"),
    ],
)
def test_statistics_that_do_not_fit_are_explained(options, value, message):
    with pytest.raises(dp.DataError, match=message):
        dp.Normalize("u", **options)(TensorDict(u=torch.tensor(value)))
