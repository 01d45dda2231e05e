"""The lab, and the command that calls it."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform import __main__ as command
from gradxform import lab


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def bowl(p):
    return (p**2).sum()


@pytest.fixture(scope="module")
def results():
    optimizers = {"<sgd>": gx.sgd, "optax": optax.sgd, "wild": gx.sgd}
    rates = {"<sgd>": [0.001, 0.01, 2.0], "optax": [0.01], "wild": 1.1}
    start = np.ones(1, "f4")
    return lab.compare(optimizers, bowl, start, rates=rates, steps=130, seeds=2, progress=False)


def test_a_diverged_run_is_marked_and_spoils_no_other(results):
    sweep = results["<sgd>"]
    np.testing.assert_allclose(sweep.losses[1, 0], 0.98 ** (2 * np.arange(130)), rtol=1e-4)
    np.testing.assert_allclose(sweep.params[1], results["optax"].params[0], rtol=1e-5)
    np.testing.assert_array_equal(sweep.diverged[:, 0], [False, False, True])
    assert (sweep.best, results["wild"].best) == (1, None)
    assert results.table().rows[0][:4] == ["<sgd>", "0.01", f"{0.98**260:.4g}", "2/6"]
    assert "&lt;sgd&gt;" in results._repr_html_()


def test_each_epoch_sees_every_example_once_in_each_seeds_own_order():
    options = {"rates": 0.0, "steps": 14, "batch_size": 1, "seeds": 2, "progress": False}
    found = lab.compare(
        {"a": gx.sgd}, lambda p, x: p * x[0], lambda key: 1.0, np.arange(7.0), **options
    )
    orders = found["a"].losses.reshape(4, 7)
    np.testing.assert_array_equal(np.sort(orders), np.tile(np.arange(7), (4, 1)))
    assert len({tuple(order) for order in orders}) == 4


def test_augmentation_is_fresh_for_each_step_and_seed_and_shared_by_the_rates():
    def augment(key, batch):
        return batch + jax.random.bits(key) / 2.0**32

    options = {"rates": [0.0, 0.0], "steps": 103, "seeds": 2, "augment": augment}
    found = lab.compare({"a": gx.sgd}, lambda p, x: p * x, 1.0, 1.0, **options)["a"]
    assert len(np.unique(found.losses[0])) == 2 * 103
    np.testing.assert_array_equal(*found.losses)
    (final,) = np.unique(found.final_loss)
    assert 1 < final < 2


def test_descend_takes_a_batch_for_each_step():
    path, losses = lab.descend(gx.sgd(1.0), lambda p, x: p * x, 1.0, 3, batches=np.arange(1.0, 4))
    np.testing.assert_array_equal([path, losses], [[1, 0, -2], [1, 0, -6]])
    with pytest.raises(ValueError, match="`batches` needs a first axis of 4"):
        lab.descend(gx.sgd(1.0), lambda p, x: p * x, 1.0, 4, batches=np.ones(3))


def test_plots_share_a_figure(results):
    figure, axes = plt.subplots(1, 2, layout="constrained")
    lab.plot_losses(results, axes[0], points=130, epoch=10)
    lab.plot_rates(results, axes[1])
    figure.draw_without_rendering()
    np.testing.assert_allclose(axes[0].lines[0].get_xdata(), np.arange(130) / 10)
    assert min(ax.get_position().width for ax in axes) > 0.3


def test_plots_show_the_data(results):
    losses = lab.plot_losses(results, points=130)
    np.testing.assert_allclose(losses.lines[0].get_ydata(), results["<sgd>"].losses[1, 0])
    assert losses.get_legend().get_texts()[-1].get_text() == "wild (diverged)"
    assert list(lab.plot_rates(results).lines[1].get_xdata()) == [2.0]
    paths = lab.plot_paths({"a": gx.sgd(0.25)}, bowl, (1, 2), 2, xlim=(-1, 2), ylim=(-1, 3))
    np.testing.assert_allclose(paths.lines[0].get_ydata(), [2, 1, 0.5])
    schedules = lab.plot_schedules({"a": gx.linear_schedule(0.0, 1.0, 2)}, 3)
    np.testing.assert_allclose(schedules.lines[0].get_ydata(), [0, 0.5, 1])


def test_the_main_job(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "STEPS", 100)
    command.main(["--out", str(tmp_path / "curves.png")])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    accuracies = {row[0]: float(row[3]) for row in rows if row and row[0] in command.OPTIMIZERS}
    assert list(accuracies) == list(command.OPTIMIZERS)
    assert min(accuracies.values()) > 0.85
    assert plt.imread(tmp_path / "curves.png").std() > 0


X, Y = np.arange(24, dtype="u1").reshape(6, 2, 2), np.array([0, 1, 2, 0, 1, 2])
GOOD = {"x_train": X, "y_train": Y, "x_test": X[:3], "y_test": Y[:3]}


@pytest.mark.parametrize(
    "changes",
    [
        {"x_train": X / 255, "x_test": X[:3, ..., None] / 255},
        {"y_train": Y[:, None] + 1.0, "y_test": Y[:3] + 1},
        {"y_train": np.array(list("abcabc")), "y_test": np.array(list("abc")), "notes": X},
        {"y_train": np.array(list("abcabc"), "S"), "y_test": np.array(["a ", "b", "c"])},
        {"y_train": np.eye(3)[Y], "y_test": np.eye(3, dtype=bool)},
        {"y_train": Y[None], "y_test": np.eye(3)},
        {"x_train": X * [1e-30, 1e60] + [0, 1e66], "x_test": X[:3] * [1e-30, 1e60] + [0, 1e66]},
    ],
)
def test_other_ways_to_save_the_same_data(tmp_path, changes):
    np.savez_compressed(tmp_path / "data.npz", **GOOD | changes)
    data = lab.load_npz(tmp_path / "data.npz")
    # The first feature reaches zero, which it keeps. The others are centred.
    want = np.transpose([[0, 0.2, 0.4], *[[-1, -0.6, -0.2]] * 3])
    np.testing.assert_allclose(data.x_test, want, rtol=1e-6)
    np.testing.assert_array_equal(data.y_train, Y)
    np.testing.assert_array_equal(data.y_test, Y[:3])


def loaded(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return lab.load_npz(tmp_path / "data.npz")


@pytest.mark.parametrize(
    "keys",
    [
        "X_train Y_train X_TEST y_Test",
        "trainX trainY testX testY",
        "train_images train_labels val_images val_labels",
        "x y x_test y_test",
    ],
)
def test_other_names_for_the_arrays(tmp_path, keys):
    got = loaded(tmp_path, **dict(zip(keys.split(), GOOD.values(), strict=True)))
    np.testing.assert_equal(got, loaded(tmp_path, **GOOD))


@pytest.mark.parametrize("keys", ["X y", "x_train y_train", "data target"])
def test_a_fifth_is_held_out_of_a_file_without_a_test_split(tmp_path, keys):
    y = np.r_[np.arange(20), [20] * 30]  # Sorted, and most classes have one example.
    data = loaded(tmp_path, **dict(zip(keys.split(), (np.arange(50), y), strict=True)))
    assert data.y_test.tolist() == [20] * 10
    assert sorted(data.y_train) == [*range(20), *[20] * 20]
    assert not set(data.x_test[:, 0]) & set(data.x_train[:, 0])


def test_constant_rare_and_outlying_features_keep_a_sensible_size(tmp_path):
    ramp, rare = np.linspace(-1, 1, 1001), np.eye(1001)[0]
    x = np.stack([0 * ramp + 1e6, 255 * rare, ramp + 1e9 * rare], 1)
    y = np.arange(1001) % 2
    data = loaded(tmp_path, x_train=x, y_train=y, x_test=[[7, 1e9, 0]], y_test=[0])
    np.testing.assert_allclose(data.x_train[1:], np.c_[0 * x[:, :2], ramp][1:], rtol=0.02)
    assert data.x_train[0].tolist() == [0, 1, 4]
    assert data.x_test.tolist() == [[0, 4, 0]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"x,y\n1,2\n", "not a sound .npz"),
        ({"x_train": X}, "lacks y_train"),
        ({"x": X, "y": Y, "x_test": X}, "lacks y_test"),
        ({"arr_0": X, "arr_1": Y}, "lacks x_train and y_train"),
        ({"x": X, "y": np.arange(6)}, "none can be held out"),
        (GOOD | {"X_train": X}, "x_train and X_train"),
        (GOOD | {"y_train": Y[:5]}, "one label for each of 6"),
        (GOOD | {"y_train": np.tri(3)[Y]}, "row 1 of y_train is not one-hot"),
        (GOOD | {"y_train": Y / 3}, "whole class numbers"),
        (GOOD | {"y_test": Y[:3] + 1}, r"labels that y_train lacks: \[3\]"),
        (GOOD | {"x_test": X[:3, 0]}, "4 features in x_train, but 2"),
        (GOOD | {"x_test": X[:3] * np.nan}, "NaN"),
        (GOOD | {"x_test": X[:0]}, "no examples"),
        (GOOD | {"x_train": X.astype(object)}, "plain arrays"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    path = tmp_path / "data.npz"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        np.savez(path, **content)
    with pytest.raises(SystemExit, match=rf"^error: .*data.npz: .*{cause}.*$"):
        command.main(["--data", str(path)])


@pytest.mark.parametrize(
    ("out", "cause"), [("no/such.png", "no folder"), ("a.npz", "end its name")]
)
def test_a_bad_output_path_is_refused_before_training(out, cause):
    with pytest.raises(SystemExit, match=cause):
        command.main(["--out", out])
