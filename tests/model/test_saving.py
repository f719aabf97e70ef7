"""state_dict, save and load."""

import dataclasses
import os
import random
import typing
from pathlib import Path

import pytest
import torch
from generators import gappy
from torch import nn

from torchimpute import Imputer
from torchimpute._core import parts
from torchimpute._model import saving

X = gappy(30)
X[:, 3] = X[:, 3].round()
KEYS = list(Imputer(categorical=[3], backend="torch").fit(X).state_dict())


@pytest.fixture(scope="module")
def imputer():
    return Imputer(categorical=[3]).fit(X)


@pytest.fixture
def path(imputer, tmp_path):
    imputer.save(tmp_path / "imputer.pt")
    return tmp_path / "imputer.pt"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "knn", "weights": "uniform", "add_indicator": True, "categorical": [3]},
        {"method": "rlls", "n_neighbors": 4, "alpha": [0.1, 1], "standardize": False},
        {"method": "lls", "n_neighbors": 4, "bounds": ([0, -1, -torch.inf, 0], None)},
    ],
    ids=str,
)
def test_round_trips(route, options, tmp_path):
    saved, path = Imputer(**options, **route).fit(X), tmp_path / "file.pt"
    parent = nn.Sequential(Imputer(**route), nn.Linear(4, 1))
    torch.save(nn.Sequential(saved, nn.Linear(4, 1)).state_dict(), path)
    parent.load_state_dict(torch.load(path, weights_only=True))
    refitted = Imputer(n_neighbors=2, **route).fit(gappy(9, 2))
    refitted.load_state_dict(saved.state_dict(), assign=True)
    saved.save(path)
    for loaded in (parent[0], refitted, Imputer.load(path, **route)):
        assert repr(loaded) == repr(saved)
        assert loaded(X).equal(saved(X))
        assert loaded.explain(X).std.equal(saved.explain(X).std)


def test_the_machine_s_options_are_not_saved(tmp_path):
    path = tmp_path / "imputer.pt"
    Imputer(method="knn", backend="torch", device="cpu", memory_limit=2**20).fit(X).save(path)
    assert repr(Imputer.load(path)) == "Imputer(method='knn')"
    assert Imputer.load(path, add_indicator=True)(X).shape == (30, 8)
    with pytest.raises(TypeError, match="method was fixed at fit"):
        Imputer.load(path, method="auto")


def test_keys_are_accounted_for(imputer):
    state = imputer.state_dict()
    assert Imputer().load_state_dict(Imputer().state_dict()) == ([], [])
    assert imputer.load_state_dict({}, strict=False).missing_keys == list(state)
    assert Imputer().load_state_dict(state | {"more": X}, strict=False) == ([], ["more"])
    assert list(state) == list(imputer.state_dict())  # loading took nothing out of it


def test_a_loaded_imputer_owns_its_tensors(imputer):
    state, loaded = {k: v.clone() for k, v in imputer.state_dict().items()}, Imputer()
    loaded.load_state_dict(state)
    state["stages.stage.estimators.neighbors.reference.donors"].zero_()
    assert loaded(X).equal(imputer(X))


@pytest.mark.parametrize("name", KEYS)
def test_a_changed_state_is_refused_and_the_old_one_kept(imputer, name):
    state, target = imputer.state_dict(), Imputer().fit(gappy())
    expected = target(X)
    without = {key: tensor for key, tensor in state.items() if key != name}
    for changed in (without, state | {name: state[name].half()}, state | {name: state[name][:-1]}):
        with pytest.raises(ValueError, match="damaged"):
            target.load_state_dict(changed)
    assert target(X).equal(expected)


@pytest.mark.parametrize("name", KEYS[1:])
def test_a_right_checksum_does_not_excuse_wrong_tensors(imputer, name):
    tensors = dict(imputer.state_dict())
    header = saving.from_tensor(tensors.pop("header"))
    del header["checksum"]

    def sealed(tensors):
        checksum = saving._checksum(header, tensors)
        return tensors | {"header": saving.as_tensor(header | {"checksum": checksum})}

    Imputer().load_state_dict(sealed(tensors))
    own, field = tensors[name], name.rpartition(".")[2]
    wrong = [own[None], own.float(), own[:0] if field == "alphas" else torch.cat([own, own])]
    if field in ("source", "first", "categorical", "slots"):
        wrong += [own + 1000, own - 1000]
    for tensor in wrong:
        with pytest.raises(ValueError, match="damaged"):
            Imputer().load_state_dict(sealed(tensors | {name: tensor}))


def test_every_tensor_of_every_part_has_a_form():
    tensors = [
        (kind.name, field.name, typing.get_args(field.type))
        for kind in parts.PARTS.values()
        for field in dataclasses.fields(kind)
        if "Tensor" in str(field.type)
    ]
    assert len(tensors) > 80
    assert [
        names for *names, args in tensors if not isinstance(args[-1:] and args[-1], parts.Form)
    ] == []


@pytest.mark.parametrize("name", ["panel", "censored-wide", "wide", "snap"])
def test_a_tensor_of_the_wrong_shape_is_refused_in_every_part(name):
    model = saving.load(Path(__file__).parents[1] / f"releases/0.2.0/{name}.pt", {}).model
    layout, tensors = parts.flatten(model)
    free = (
        "levels",
        "atoms",
        "quantiles",
        "alphas",
        "table",
        "links.columns",
    )  # no other size depends on theirs
    for key, tensor in tensors.items():
        wrong = [tensor[None]]
        if tensor.numel() and not any(word in key for word in free):
            wrong.append(torch.cat([tensor, tensor[:1]]))
        for each in wrong:
            with pytest.raises((ValueError, RuntimeError, TypeError)):
                parts.check(parts.assemble(layout, tensors | {key: each}))


@pytest.mark.filterwarnings("ignore")
def test_a_flipped_byte_is_refused_or_harmless(imputer, path):
    whole, expected, choose = path.read_bytes(), imputer(X), random.Random(0)
    refused = 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[choose.randrange(len(whole))] ^= 1 << choose.randrange(8)
        path.write_bytes(damaged)
        try:
            loaded = Imputer.load(path)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert loaded(X).equal(expected)
    assert refused > 100


def test_truncated_foreign_and_absent_files(path):
    whole = path.read_bytes()
    for content in (b"", whole[:100], whole[:-30], b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a saved imputer, or is truncated"):
            Imputer.load(path)
    for foreign in (X, [1], nn.Linear(2, 2).state_dict(), {"header": X}, {"header": "text"}):
        torch.save(foreign, path)
        with pytest.raises(ValueError, match="not a saved imputer"):
            Imputer.load(path)
    with pytest.raises(FileNotFoundError):
        Imputer.load(path.with_name("absent.pt"))


def test_a_newer_format(imputer, path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(saving, "FORMAT", 4)
        imputer.save(path)
    with pytest.raises(ValueError, match=r"has format 4.*upgrade"):
        Imputer.load(path)


def test_loading_runs_no_code(path):
    class MakesAFolder:
        def __reduce__(self):
            return Path.mkdir, (path.with_name("made"),)

    torch.save({"header": MakesAFolder()}, path)
    with pytest.raises(ValueError, match="not a saved imputer"):
        Imputer.load(path)
    assert not path.with_name("made").exists()


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch, error):
    def fail(_):
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        Imputer().fit(gappy()).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions_and_names_an_absent_folder(imputer, path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    imputer.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match=r"absent/imputer\.pt"):
        imputer.save(path.parent / "absent/imputer.pt")
