"""A seeded state machine over one checkpoint's path, beside a model of the versions that it has to hold."""

import contextlib
import io
import itertools
import json
import random
import warnings

import fsspec
import pytest
import torch
from safetensors.torch import load

import core
from core._checkpoint import stores
from core._cli.main import main


class Killed(BaseException):
    pass


def model_with(number):
    model = torch.nn.Linear(4, 2, bias=False)
    torch.nn.init.constant_(model.weight, number)
    return model


def state_with(number):
    """A load of this state reads every file, the random streams included."""
    return {"model": (model := model_with(number)), "optimizer": torch.optim.SGD(model.parameters()), "number": number}


class History:
    """`versions` has each version's number and whether it is whole, newest first."""

    def __init__(self, rt, root, seed):
        self.rt, self.root, self.random = rt, root, random.Random(seed)
        self.fs = fsspec.url_to_fs(root, use_listings_cache=False, skip_instance_cache=True)[0]
        self.numbers, self.path, self.versions, self.keep = itertools.count(1), f"{root}/run-0", [], 1
        self.outside, self.exported = {}, None

    def run(self, steps):
        rules = [self.save] * 4 + [self.fail] * 4 + [self.save_nan, self.damage, self.damage, self.export, self.fork]
        for _ in range(steps):
            self.random.choice(rules)()
            self.check()

    def files(self, path):
        return {name: self.fs.cat_file(name) for name in self.fs.find(path)}

    def inspected(self):
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            main(["inspect", self.path, "--json", "--verify"])
        return json.loads(text.getvalue())["versions"] if text.getvalue() else []

    def _save(self, number, keep):
        options = {"keep": keep, "wait": self.random.random() < 0.5}
        if saving := self.rt.save(self.path, state_with(number), **options):
            saving.result()

    def _note(self, number, keep):
        self.versions.insert(0, (number, True))
        self.keep = keep or self.keep

    def _kept(self):
        """Return the versions up to the last whole one that `keep` covers."""
        wholes = [at for at, (_, is_whole) in enumerate(self.versions) if is_whole]
        return self.versions[: wholes[self.keep - 1] + 1] if len(wholes) >= self.keep else self.versions

    def save(self):
        self._save(number := next(self.numbers), keep := self.random.choice([None, None, 1, 2, 3]))
        self._note(number, keep)
        self.versions = self._kept()

    def save_nan(self):
        if self.versions:
            with pytest.raises(core.CoreError, match=r"Nothing was saved.*NaN.* in model/weight"):
                self._save(torch.nan, 1)

    def fail(self):
        """Let a change of the store fail, before or after it is made. After a kill, no further one is made."""
        number, calls, first = next(self.numbers), itertools.count(), self.random.randrange(14)
        is_kill, is_made = self.random.random() < 0.5, self.random.random() < 0.5

        def failing(method):
            def call(store, *args, **kwargs):
                if (at := next(calls)) == first and is_made:
                    method(store, *args, **kwargs)
                if at == first or (is_kill and at > first):
                    raise Killed if is_kill else PermissionError("Forbidden")
                return method(store, *args, **kwargs)

            return call

        kind, outcomes = type(stores.open_store(self.path)), {True, False}
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True):
            for name in ("write", "_remove_file"):
                patch.setattr(kind, name, failing(getattr(kind, name)))
            try:
                self.rt.save(self.path, state_with(number))
                outcomes = {True}
            except core.CoreError as error:
                outcomes = {False} if "Nothing was saved" in str(error) else set()
            except Killed:
                pass
        try:
            is_saved = self.rt.load(self.path, state := {}, missing_ok=True) and state["number"] == number
        except core.CoreError:
            is_saved = False
        assert is_saved in outcomes
        if is_saved:  # it may have removed some of what lies behind the versions to keep
            self._note(number, None)
            self.versions = self.versions[: max(len(self._kept()), len(self.inspected()))]
            if len(self.versions) > len(self._kept()):
                self.save()

    def damage(self):
        found = [(at, each["folder"]) for at, each in enumerate(self.inspected()) if not each["damage"]]
        if found and not stores.open_store(self.path).is_link((chosen := self.random.choice(found))[1]):
            data = self.fs.cat_file(
                name := f"{self.path}/{chosen[1]}/{self.random.choice(['rank-0-0.bin', 'rank-0.json'])}"
            )
            self.fs.rm_file(name)
            if changed := self.random.choice([None, data[:-1], bytes([data[0] ^ 1]) + data[1:]]):
                self.fs.pipe_file(name, changed)
            self.versions[chosen[0]] = self.versions[chosen[0]][0], False

    def export(self):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if main(["export", self.path, f"{self.root}/export/", "--force"]) == 0:
                self.exported = self.versions[0][0]
        if self.exported:
            [data] = self.files(f"{self.root}/export").values()
            assert (load(data)["weight"] == self.exported).all()

    def fork(self):
        """Go on in a copy of the path, or in a folder of links to what it holds."""
        old, self.path = self.path, f"{self.root}/run-{next(self.numbers)}"
        if "://" not in old:
            self.fs.makedirs(self.path)
        if "://" not in old and self.fs.exists(old) and self.random.random() < 0.6:
            for name in self.fs.ls(old):
                self.fs.symlink(name, f"{self.path}/{name.rpartition('/')[2]}")
        else:
            store = stores.open_store(old)
            for name, file in store.listing().items():
                for each in [name] if file else [f"{name}/{inner}" for inner in store.listing(name)]:
                    self.fs.makedirs(f"{self.path}/{name}", exist_ok=True) if "://" not in old and not file else None
                    self.fs.pipe_file(f"{self.path}/{each}", store.read(each))
        self.outside[old] = self._own_files(old)

    def _own_files(self, path):
        store = stores.open_store(path)
        return {name: file or store.listing(name) for name, file in store.listing().items()}

    def check(self):
        assert [not each["damage"] for each in self.inspected()] == [is_whole for _, is_whole in self.versions]
        assert self.versions or not self.rt.load(self.path, {}, missing_ok=True)
        for back, (number, is_whole) in enumerate(self.versions):
            with contextlib.nullcontext() if is_whole else pytest.raises(core.CoreError, match="Nothing was loaded"):
                self.rt.load(self.path, state := state_with(0), back=back, missing_ok=True)
            assert not is_whole or (state["number"] == number and (state["model"].weight == number).all())
        assert {path: self._own_files(path) for path in self.outside} == self.outside
